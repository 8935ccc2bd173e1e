site_name: circe_torch
site_description: Make a PyTorch model ignore what it should not use, and test whether it does.
strict: true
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
  - A first run: index.md
  - Test conditional independence: test-independence.md
  - The three variables: variables.md
  - Fine-tune a pretrained model: fine-tune.md
  - Make a table model fair: fair-table-model.md
  - Training:
      - Penalties: penalties.md
      - Lightning: lightning.md
      - Fairness: fairness.md
      - Domain shift: domain-shift.md
      - Kernels and the embedding: kernels.md
  - Testing:
      - Audit a model: audit-a-model.md
      - Gaps between groups: gaps.md
      - Auditing a file: audit-files.md
      - The kernel tests: testing.md
      - The sequential and classifier tests: other-tests.md
      - Causal discovery: causal-discovery.md
      - Dependence structure: structure.md
  - Experiments:
      - Running them: experiments.md
      - Training results: results.md
      - Results of the tests: results-tests.md
      - Testing studies: studies.md
  - Speed: speed.md
  - Architecture: architecture.md
  - API reference: api.md
