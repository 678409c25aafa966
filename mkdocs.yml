site_name: asyncrl
use_directory_urls: false # So that the pages also open from a folder, with no server.

theme:
  name: material
  font: false # The site loads nothing from other hosts.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.tabs
    - toc.integrate # It leaves room for 100 columns of code.
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Light }

extra_css:
  - site.css

hooks:
  - scripts/site/hooks.py

watch:
  - README.md

plugins:
  - search:
      separator: '[\s\-.,=/]+' # So that max_lag finds algo.max_lag.
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: null
            filters: ["!^_", "!^Config$", "!^Settings$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - tables
  - toc: { permalink: true, toc_depth: 3 }

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

# index.md, changelog.md and source/ come from scripts/site/hooks.py.
not_in_nav: /source/

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/first-run.md
      - tutorials/own-env.md
      - tutorials/own-loop.md
      - tutorials/new-algorithm.md
      - tutorials/remotes.md
      - tutorials/several-agents.md
      - tutorials/study.md
      - tutorials/slurm.md
      - tutorials/publishing.md
      - scheduling.md
      - migrating.md
  - Manual:
      - training.md
      - sweeps.md
      - tuning.md
      - envs.md
      - loops.md
      - callbacks.md
      - multi-agent.md
      - language-models.md
      - agents.md
      - learners.md
      - sources.md
      - remotes.md
      - runs.md
      - deploying.md
      - tracking.md
      - comparing.md
      - sharing.md
      - repositories.md
      - faults.md
      - cluster.md
      - speed.md
      - watching.md
      - gpu.md
      - repeating.md
      - sizing.md
  - Algorithms:
      - Overview: algorithms.md
      - algorithms/ppo.md
      - algorithms/impala.md
      - algorithms/appo.md
      - algorithms/mappo.md
      - algorithms/pqn.md
      - algorithms/dqn.md
      - algorithms/ddpg.md
      - algorithms/td3.md
      - algorithms/sac.md
      - algorithms/tqc.md
      - algorithms/crossq.md
      - algorithms/xqc.md
      - algorithms/redq.md
      - algorithms/droq.md
      - algorithms/her.md
      - algorithms/bc.md
      - algorithms/iql.md
      - algorithms/td3bc.md
      - algorithms/grpo.md
      - algorithms/alphazero.md
      - off-policy.md
      - samplers.md
      - cloning.md
      - scores.md
      - defaults.md
  - Reference:
      - settings.md
      - metrics.md
      - api.md
      - changelog.md
      - source/index.md
  - Design:
      - architecture.md
      - benchmarks.md
