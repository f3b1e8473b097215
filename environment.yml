name: nbkit
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pip
  # conda-forge's deepspeed and trl are too old, so the libraries come from pip.
  - pip:
      - --constraint constraints.txt
      - torch==2.13.0
      - --editable .[lab]
