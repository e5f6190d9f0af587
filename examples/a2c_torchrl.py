"""The online one-step actor-critic on CartPole, through TorchRL: one update for each step."""

from torchrl.envs import GymEnv

from rl_plugins import recipes


def main(steps: int = 30_000, compile: bool = True) -> None:
    recipe = recipes.A2C(
        GymEnv("CartPole-v1"),
        seed=0,
        n_steps=1,
        gamma=0.98,
        learning_rate=recipes.Linear(2e-3, 0.0),
        # With no clipping and so large an eps, steps grow with the TD error.
        max_grad_norm=None,
        rms_prop_eps=10.0,
        vf_coef=10.0,  # the critic learns faster than the actor
        compile=compile,
    )
    recipe.trainer(total_frames=steps).train()
    print("Mean return:", recipe.evaluate(GymEnv("CartPole-v1"), n_episodes=5).mean())


if __name__ == "__main__":
    main()
