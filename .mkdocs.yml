site_name: actor-critic-toolkit
site_dir: build/site
use_directory_urls: false
theme:
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
nav:
  - index.md
  - Tutorials:
      - tutorials/first-agent.md
      - tutorials/own-env.md
      - tutorials/own-network.md
      - tutorials/own-loop.md
      - tutorials/new-algorithm.md
      - tutorials/seeds-and-comparison.md
      - tutorials/preemption.md
      - tutorials/deployment.md
      - tutorials/inventory.md
      - tutorials/from-sb3.md
      - tutorials/from-torchrl.md
      - tutorials/recorded-data.md
      - tutorials/from-a-log.md
      - tutorials/a-game.md
      - tutorials/navigation.md
  - Recipes: [recipes.md, ppo.md, ppo-lagrangian.md, mappo.md, selfplay.md, inference-server.md, csac.md, sac.md, td3.md, dqn.md, replay.md, logs.md, bc.md, threaded-ac.md, reinforce.md, a2c.md, a3c.md, navigation.md, scenes.md]
  - Manual:
      - reference.md
      - settings.md
      - environments.md
      - networks.md
      - agents.md
      - steering.md
      - experiments.md
      - scaling.md
      - failures.md
      - importing.md
      - troubleshooting.md
      - api.md
      - compatibility.md
      - changelog.md
      - benchmarks.md
      - design.md
      - internals.md
