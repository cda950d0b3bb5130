# tools/make_env.sh adds Detectron2, and the Python packages of pyproject.toml as wheels.
name: fred
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14  # ONNX Runtime has no wheel for 3.15
  - pip
  - font-ttf-noto-cjk  # class names in Chinese, Japanese and Korean
  - cxx-compiler  # for torch.compile
