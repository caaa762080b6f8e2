site_name: actor-critic-toolkit
site_dir: build/site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            # The page is the public surface, so it leaves out methods that only the toolkit calls.
            filters: ["!^_[^_]", "!^(for_rendering|make_on_device|make_vector|register_here)$"]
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
      - tutorials/from-sb3-or-cleanrl.md
      - tutorials/recorded-data.md
      - tutorials/navigation.md
  - Recipes: [ppo.md, inference-server.md, threaded-ac.md, reinforce.md, a2c.md, a3c.md]
  - Manual:
      - reference.md
      - environments.md
      - networks.md
      - experiments.md
      - scaling.md
      - failures.md
      - importing.md
      - troubleshooting.md
      - api.md
      - benchmarks.md
      - design.md
