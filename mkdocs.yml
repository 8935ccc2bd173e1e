site_name: circe_torch
site_description: Make a PyTorch model ignore what it should not use, and test whether it does.
strict: true
validation:
  omitted_files: warn
  anchors: warn
theme: readthedocs
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
nav:
  - Start here: index.md
  - Jobs:
      - Remove a shortcut from a network: remove-a-shortcut.md
      - Fine-tune a pretrained model: fine-tune.md
      - Make a table model fair: fair-table-model.md
      - Audit a model: audit-a-model.md
      - Test conditional independence: test-independence.md
  - Reference for training:
      - The three variables: variables.md
      - Penalties: penalties.md
      - Fairness: fairness.md
      - Lightning: lightning.md
      - Experiments with circe-run: experiments.md
      - Kernels and the embedding: kernels.md
  - Reference for testing:
      - Gaps between groups: gaps.md
      - Auditing a file: audit-files.md
      - The kernel tests: testing.md
      - The sequential and classifier tests: other-tests.md
      - Causal discovery: causal-discovery.md
      - Dependence structure: structure.md
  - Results:
      - Training on generated problems: results-training.md
      - Training on real data: results-real.md
      - Level and power of the tests: results-tests.md
      - Studies of the tests: studies.md
      - Speed: speed.md
  - For developers:
      - Architecture: architecture.md
      - API reference: api.md
