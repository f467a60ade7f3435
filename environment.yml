# micromamba create -f environment.yml && micromamba activate npu-kit
# With an Ascend card, install into the environment that already has torch_npu instead: pip install .
name: npu-kit
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[lab]
