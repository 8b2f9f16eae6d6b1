site_name: replaysvc
site_description: An episodic replay dataset service for world-model reinforcement learning
site_dir: build/site
strict: true
# Pages link to each other by file name, so the site can also be opened from disk.
use_directory_urls: false

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # The site loads nothing from the network, and the theme's default fonts would.
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 4
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: [!relative $config_dir]
      check_paths: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., clients]
          options:
            # Read the source without importing it, so that a build needs neither torch nor Ray.
            allow_inspection: false
            preload_modules: [replaysvc_core]
            docstring_style: google
            # `sample` documents each of its **options, and a test checks that list.
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            docstring_section_style: list
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_attribute_values: false
            heading_level: 3
            show_root_heading: true
            separate_signature: true
            show_signature_annotations: true
            line_length: 80
            # Both would name private modules.
            show_source: false
            show_bases: false

watch: [clients, examples, replaysvc]

nav:
  - Overview: index.md
  - Tutorial: tutorial.md
  - Install: install.md
  - Guides:
      - Switch your trainer: guides/switch-trainer.md
      - Trainers:
          - r2dreamer: guides/trainers/r2dreamer.md
          - DreamerV3: guides/trainers/dreamerv3.md
          - dreamerv3-torch: guides/trainers/dreamerv3-torch.md
          - TD-MPC2: guides/trainers/tdmpc2.md
          - Stable-Baselines3: guides/trainers/sb3.md
          - TorchRL: guides/trainers/torchrl.md
      - Run a sweep: guides/sweep.md
      - Checkpoint and roll back: guides/checkpoint.md
      - Feed a JAX learner: guides/jax.md
      - Import a dataset: guides/import.md
      - Go beyond uniform replay: guides/replay.md
      - Cache an encoder's latents: guides/latents.md
      - Train on many tasks: guides/tasks.md
      - Train the agent: guides/train.md
      - Run on a cluster: guides/cluster.md
      - Run in containers: guides/docker.md
      - Recover from a fault: guides/recover.md
  - Reference:
      - Python API: reference/python.md
      - Datasets: reference/datasets.md
      - Writers and streams: reference/clients.md
      - Sampling: reference/sampling.md
      - Retries and failures: reference/failures.md
      - Environment variables: reference/environment.md
      - Commands and the server: reference/server.md
      - Viewer: reference/viewer.md
      - HTTP API: reference/http.md
      - Import and export formats: reference/import-export.md
      - The agent: reference/agent.md
      - Training settings: reference/config.md
      - Sharding: reference/sharding.md
      - Archive: reference/archive.md
      - Stored format: reference/format.md
      - Performance: reference/performance.md
  - Architecture: architecture.md
