"""Puts known mistakes into a copy of the code, one at a time, and counts those that a test catches.

Each is a mistake found in public implementations of these algorithms. Needs ``os.fork``.
"""

import argparse
import importlib
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import pytest

ROOT = Path(__file__).parents[1]
HOSTS = ("torchrl.envs", "torchrl.objectives", "stable_baselines3", "gpytorch", "torch._dynamo", "hypothesis")


class Mistake(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str


# fmt: off
OPTION_CRITIC = [
    Mistake("a truncated episode does not bootstrap", "objectives/base/contract.py",
            "cut = (terminated if valid is None", "cut = (done if valid is None"),
    Mistake("a terminated episode bootstraps", "objectives/base/contract.py",
            "cut = (terminated if valid is None", "cut = (terminated & False if valid is None"),
    Mistake("the arrival value is max Q", "functional/options.py",
            "(1 - termination) * values + termination *", "0 * values +"),
    Mistake("the arrival value swaps β and 1 - β", "functional/options.py",
            "(1 - termination) * values + termination *", "termination * values + (1 - termination) *"),
    Mistake("the margin ξ has the wrong sign", "functional/option_critic.py",
            "- state_value + margin", "- state_value - margin"),
    Mistake("the ε-greedy V ignores ε", "functional/option_critic.py",
            "(1 - epsilon) * mask_scores(values, allowed).amax(-1) + epsilon * mean", "values.amax(-1)"),
    Mistake("an option ends with probability 1 - β", "functional/option_critic.py",
            "torch.rand_like(beta) < beta", "torch.rand_like(beta) > beta"),
    Mistake("an option ends by the greedy option's β", "functional/option_critic.py",
            "pick(termination, previous_option)", "pick(termination, values.argmax(-1))"),
    Mistake("the policy loss trains Q", "objectives/options/option_critic.py",
            "-log_prob * error.detach()", "-log_prob * error"),
    Mistake("the termination loss trains Q", "objectives/options/base.py",
            "termination_advantage(heads.values.detach(),", "termination_advantage(heads.values,"),
    Mistake("termination trains the new option", "objectives/options/base.py",
            "(data, keys.previous_option, shape)", "(data, keys.option, shape)"),
    Mistake("termination uses another state than that of arrival", "objectives/options/base.py",
            "beta = pick(heads.termination, previous)",
            "beta = pick(self._heads(data['next']).termination, previous)"),
    Mistake("only the first rollout trains", "objectives/options/option_critic.py",
            "returns = self._value_targets(tensordict)",
            "returns = vars(self).setdefault('first', self._value_targets(tensordict))"),
]
DQN = [
    Mistake("terminal transitions bootstrap", "objectives/base/contract.py",
            "cut = (terminated if valid is None", "cut = (terminated & False if valid is None"),
    Mistake("the target is not discounted", "objectives/base/contract.py",
            "reward + gamma * next_value", "reward + next_value"),
    Mistake("terminal transitions are left out of the loss", "objectives/values/dqn.py",
            "self._reduced(loss, valid, weight)",
            "self._reduced(loss * ~tensordict['next', 'terminated'].reshape(loss.shape), valid, weight)"),
    Mistake("weights multiply the mean loss", "objectives/base/contract.py",
            "loss * weight.to(loss.dtype)", "loss * weight.mean()"),
    Mistake("the weighted loss is divided by Σw", "objectives/base/contract.py",
            "loss * weight.to(loss.dtype)", "loss * weight / weight.mean()"),
    Mistake("weights scale δ inside Huber's loss", "objectives/values/dqn.py",
            "losses, estimate = self._distance(chosen, target)",
            "w, weight = 1 if weight is None else weight[..., None], None; "
            "losses, estimate = self._distance(w * chosen, w * target)"),
    Mistake("noise scales get no gradient", "objectives/values/dqn.py",
            "= ExplorationType.RANDOM", "= ExplorationType.DETERMINISTIC"),
]
ENSEMBLE = [
    Mistake("one member's loss is not DQN's", "objectives/values/ensemble_dqn.py",
            "torch.where(mask, losses, 0).sum(-1)", "0.5 * torch.where(mask, losses, 0).sum(-1)"),
    Mistake("members start equal", "modules/values/ensemble.py",
            "torch.empty(n_members, in_features, out_features))",
            "torch.empty(1, in_features, out_features)).repeat(n_members, 1, 1)"),
    Mistake("members share one prior", "modules/values/ensemble.py",
            "self.scales = scales",
            "self.scales = scales; [x.copy_(x[:1].clone()) for x in (prior or nn.Module()).parameters()]"),
    Mistake("priors train", "modules/values/ensemble.py",
            "self.prior(*inputs).detach()", "self.prior.requires_grad_()(*inputs)"),
    Mistake("a masked member trains", "objectives/values/ensemble_dqn.py",
            "torch.where(mask, losses, 0).sum(-1)", "losses.sum(-1)"),
    Mistake("the loss trains a copy of the network that acts", "objectives/values/ensemble_dqn.py",
            "super().__init__(value_network,",
            "super().__init__(__import__('copy').deepcopy(value_network),"),
    Mistake("the target maximizes over padded candidates", "functional/q_learning.py",
            "allowed = mask_scores(values, mask)", "allowed = values"),
    Mistake("the double target chooses a padded candidate", "functional/q_learning.py",
            "masked_argmax(selector, mask)", "masked_argmax(selector)"),
    Mistake("acting chooses a padded candidate", "functional/acting.py",
            "mask_scores(scores, mask).argmax(-1)", "scores.argmax(-1)"),
]
GP = [
    Mistake("the bounds are swapped", "functional/bounds.py",
            "mean - half_width, mean + half_width", "mean + half_width, mean - half_width"),
    Mistake("the bounds use the variance", "functional/bounds.py",
            "require_beta(beta) * std", "require_beta(beta) * std**2"),
    Mistake("all heads bootstrap from their mean", "objectives/values/dqn.py",
            "expand_as(chosen), next_value, valid)",
            "expand_as(chosen), next_value.mean(-1, keepdim=True).expand_as(chosen), valid)"),
    Mistake("terminal transitions bootstrap", "objectives/base/contract.py",
            "cut = (terminated if valid is None", "cut = (terminated & False if valid is None"),
    Mistake("repeated inputs are divided by their zero spread", "modules/gp/reward_gp.py",
            "torch.where(sparse_gp.is_negligible(std, self.input_mean), 1.0, std)", "std"),
    Mistake("constant rewards are divided by their zero spread", "functional/sparse_gp.py",
            "mean.abs().where(mean != 0, 1) if is_constant else std", "std"),
]
SAC = [
    Mistake("the actor loss moves the critics", "objectives/actor_critic/soft.py",
            '.detach(), "fixed")', '.detach(), "online")'),
    Mistake("the actor loss moves α", "objectives/actor_critic/soft.py",
            "loss_actor = alpha * policy.log_prob", "loss_actor = self.log_alpha.exp() * policy.log_prob"),
    Mistake("a fixed α is learned", "objectives/actor_critic/sac.py",
            "fixed_alpha=fixed_alpha,", "fixed_alpha=False,"),
    Mistake("a reloaded learner has a new optimizer", "learner/learner.py",
            "part.load_state_dict(state_dict[name])",
            "name == 'optimizer' or part.load_state_dict(state_dict[name])"),
]
SAVED_SAC = [
    Mistake(f"a reloaded model has {name}", "sb3/common/algorithm.py",
            "force_reset, **settings)", "force_reset, **settings).spoilt()\n\n    def spoilt(model):\n"
            f"        {spoil}\n        return model")
    for name, spoil in {
        "targets that copy the critics": "model.critic_target.load_state_dict(model.critic.state_dict())",
        "its first α": "model.log_ent_coef.data.zero_()",
        "a new critic optimizer": "model.critic.optimizer.state.clear()",
    }.items()
]
PEARL = [
    Mistake("factors are not weighted by precision", "functional/task_inference.py",
            "masked_sum(mean / variance, mask)", "masked_sum(mean, mask)"),
    Mistake("the product's variance is its σ", "functional/task_inference.py",
            "return weighted_mean * variance, variance", "return weighted_mean * variance, variance.sqrt()"),
    Mistake("the KL takes log σ for log σ²", "functional/task_inference.py",
            "- variance.log())", "- variance.sqrt().log())"),
    Mistake("the encoder learns from the KL alone", "objectives/meta/base.py",
            "batch.set(key, latent.expand(shape))", "batch.set(key, latent.detach().expand(shape))"),
    Mistake("the actor loss trains the encoder", "objectives/actor_critic/soft.py",
            "self._states(tensordict).detach()", "self._states(tensordict)"),
    Mistake("TorchRL's actor loss trains the encoder", "objectives/meta/pearl.py",
            "(transitions, latent.detach(), latent)", "(transitions, latent, latent)"),
    Mistake("the target's action is drawn at s", "objectives/actor_critic/soft.py",
            "with frozen(self.actor_network):",
            "with frozen(self.actor_network), "
            "__import__('unittest.mock').mock.patch.object(self, '_distribution_parameters', "
            "lambda _: type(self)._distribution_parameters(self, self._states(tensordict))):"),
    Mistake("the context's order matters", "functional/task_inference.py",
            "masked_sum(mean / variance, mask)", "masked_sum((mean / variance).cumsum(-2), mask)"),
    Mistake("padding counts as context", "functional/task_inference.py",
            "torch.where(mask.unsqueeze(-1), values, 0).sum(-2)", "values.sum(-2)"),
    Mistake("s' is left out of the context", "modules/meta/context_features.py",
            "self.observation_encoder(each) - state", "0 * state"),
    Mistake("a collector's belief outlives its task", "modules/meta/task_latent.py",
            "torch.where(is_init & (episode == 0), 0, belief)", "belief"),
]
ADAPTATION = [
    Mistake("adapting also uses earlier tasks' data", "sb3/meta/trial.py",
            "self._context: list[list[TensorDictBase]] = [[] for _ in tasks]",
            "self._context = [vars(policy).setdefault(f'context{i}', []) for i in range(len(tasks))]"),
    Mistake("a new task starts with the last one's z", "sb3/meta/trial.py",
            "self.state = self._episode_state(self._start.repeat(len(tasks), 1))",
            "self.state = vars(policy).setdefault(f'z{len(tasks)}', "
            "self._episode_state(self._start.repeat(len(tasks), 1)))"),
]
VARIBAD = [
    Mistake("a belief holds the step that it chooses", "objectives/meta/varibad.py",
            "for own in (steps, steps + 1)", "for own in (steps + 1, steps + 1)"),
    Mistake("the target reads the old belief", "objectives/meta/varibad.py",
            "for own in (steps, steps + 1)", "for own in (steps, steps)"),
    Mistake("the KL runs the wrong way", "objectives/meta/varibad.py",
            "*encoder.posterior(after), *encoder.posterior(before)",
            "*encoder.posterior(before), *encoder.posterior(after)"),
]
POLICY_GRADIENT = [
    Mistake("the ratio is that of one dimension, not of the whole action", "functional/policy_gradient.py",
            "values.flatten(len(shape)).sum(-1)", "values.flatten(len(shape)).mean(-1)"),
    Mistake("the ratio is not clipped", "functional/policy_gradient.py",
            "ratio.clamp(1 - epsilon, 1 + epsilon)", "ratio"),
    Mistake("equal advantages are divided by 0", "functional/policy_gradient.py",
            "(values.std() + 1e-8)", "values.std()"),
    Mistake("advantages are scaled but not centred", "functional/policy_gradient.py",
            "(values - values.mean()) /", "values /"),
    Mistake("the gradient reaches V'", "objectives/actor_critic/base.py",
            "self._frozen_value(data, following=True)",
            "self._value(self.critic_network(self._inputs(data['next'])))"),
    Mistake("the actor loss trains V", "objectives/base/advantage.py",
            "return target - value.detach(), target", "return target - value, target"),
    Mistake("a categorical's entropy is the mean of -log p", "objectives/actor_critic/base.py",
            "return policy.entropy()",
            "return -policy.logits.mean(-1) if isinstance(policy, Categorical) else policy.entropy()"),
    Mistake("a Gaussian's entropy is averaged over dimensions", "objectives/actor_critic/base.py",
            "return policy.entropy()",
            "return policy.entropy() / (1 if isinstance(policy, Categorical) else policy.mean.shape[-1])"),
    Mistake("the KL is from new to old", "functional/policy_gradient.py",
            "kl_divergence(*pair)", "kl_divergence(*pair[::-1])"),
]

# Each group's mistakes, the test files that should catch them, and which of their tests to run.
FAST = "not compile and not dynamo"
GROUPS = {
    "option-critic": (OPTION_CRITIC, "objectives/test_option_critic.py functional/test_formulas.py", FAST),
    "dqn": (DQN, "objectives/test_dqn.py", FAST),
    "ensemble": (ENSEMBLE, "modules/test_networks.py objectives/test_ensemble_dqn.py test_properties.py",
                 "test_networks or test_ensemble_dqn or every_mask or best_valid"),
    "gp": (GP, "functional/test_formulas.py objectives/test_ensemble_dqn.py modules/test_reward_gp.py",
           "bound or finite"),
    "sac": (SAC, "objectives/test_sac.py", FAST),
    "saved-sac": (SAVED_SAC, "sb3/test_resume.py", "bit_identical and SAC"),
    "pearl": (PEARL, "test_properties.py modules/test_context_encoders.py objectives/test_pearl.py",
              f"{FAST} and (gaussians or not test_properties)"),
    "varibad": (VARIBAD, "objectives/test_varibad.py", "before"),
    "adaptation": (ADAPTATION, "sb3/test_pearl.py", "data_alone or clears"),
    "policy-gradient": (POLICY_GRADIENT, "objectives/test_actor_critic.py", FAST),
}
# fmt: on


class FirstFailure:
    """A pytest plugin that notes which test failed, and how."""

    def __init__(self, note: Path) -> None:
        self.note = note

    def pytest_runtest_makereport(self, item: Any, call: Any) -> None:
        if call.excinfo is not None:
            self.note.write_text(f"{item.name} ({call.excinfo.typename})")


def first_failure(copy: Path, files: str, selection: str) -> str | None:
    """Run tests in a fork, which has the host libraries imported already but not the package."""
    note = copy / "failure.txt"
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        status = 3
        try:
            os.chdir(copy)
            sys.path.insert(0, str(copy))
            os.dup2(os.open("pytest.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), sys.stdout.fileno())
            assert Path(importlib.import_module("rl_plugins").__file__).is_relative_to(copy)
            paths = [f"tests/{name}" for name in files.split()]
            options = ["-xq", "--tb=line", "--assert=plain", "-p", "no:cacheprovider", "-k", selection]
            status = pytest.main([*options, *paths], [FirstFailure(note)])
            sys.stdout.flush()
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise RuntimeError(f"The tests could not run:\n{(copy / 'pytest.log').read_text()}")
    return note.read_text() if status else None


def caught_by(copy: Path, mistake: Mistake, files: str, selection: str) -> str | None:
    path = copy / "rl_plugins" / mistake.path
    source = path.read_text()
    try:
        path.write_text(source.replace(mistake.right, mistake.wrong))
        return first_failure(copy, files, selection)
    finally:
        path.write_text(source)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    groups = {name: GROUPS[name] for name in parser.parse_args().groups}
    mistakes = [mistake for group in groups.values() for mistake in group[0]]
    if stale := [x for x in mistakes if (ROOT / "rl_plugins" / x.path).read_text().count(x.right) != 1]:
        sys.exit("\n".join(f"{x.path} must hold exactly one {x.right!r}, for: {x.name}" for x in stale))
    for host in HOSTS:
        importlib.import_module(host)
    sys.dont_write_bytecode = True  # a cached module could outlive its mistake

    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder).resolve()
        for name in ("rl_plugins", "tests"):
            shutil.copytree(ROOT / name, copy / name)
        shutil.copy(ROOT / "pyproject.toml", copy)
        for name, (group, *tests) in groups.items():
            if failure := first_failure(copy, *tests):
                sys.exit(f"{failure} fails with no mistake put in.")
            for mistake in group:
                failure = caught_by(copy, mistake, *tests)
                caught += failure is not None
                print(f"{name}: {mistake.name}: {failure or 'MISSED'}")
    print(f"{caught} of {len(mistakes)} mistakes were caught.")
    sys.exit(caught < len(mistakes))


if __name__ == "__main__":
    main()
