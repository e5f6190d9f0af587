site_name: rl_plugins
strict: true
use_directory_urls: false  # so that site/index.html works without a server
theme: {name: readthedocs, highlightjs: false}
hooks: [scripts/site_hooks.py]
not_in_nav: /source/
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
markdown_extensions: [tables, pymdownx.superfences, {pymdownx.highlight: {noclasses: true}}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/reuse-options.md
      - tutorials/adapt.md
      - tutorials/explore.md
      - tutorials/stay-safe.md
      - tutorials/speed-up.md
  - Algorithms:
      - choosing.md
      - option-dqn.md
      - option-critic.md
      - varibad.md
      - pearl.md
      - bootstrapped-dqn.md
      - gp-bounded-dqn.md
      - xqc.md
      - dqn.md
      - sac.md
      - ppo.md
  - Topics: [units.md, options.md, meta-rl.md, constraints.md, safety.md, gp.md, offline.md, environments.md, pictures.md]
  - With SB3: [moving-from-sb3.md, sb3.md, command-line.md, export.md, long-runs.md]
  - With TorchRL: [recipes.md, composing.md, learner.md, stock-losses.md, host-faults.md]
  - Measurements: [speed.md, tracing.md, benchmarks.md]
  - API:
      - api/sb3.md
      - api/recipes.md
      - api/objectives.md
      - api/builders.md
      - api/modules.md
      - api/data.md
      - api/learner.md
      - api/plot.md
      - api/envs.md
      - api/functional.md
  - changelog.md
  - contributing.md
