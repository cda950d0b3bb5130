#!/bin/sh
# Build the training environment in the directory $1, and install FRED into it.
set -eu
prefix=$1
python=$prefix/bin/python
cd "$(dirname "$0")/.."

conda_tool=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$conda_tool" ]; then
    echo "No conda tool found: downloading micromamba into .bootstrap/" >&2
    python3 -m venv .bootstrap/venv
    .bootstrap/venv/bin/pip install --quiet py-rattler
    .bootstrap/venv/bin/python tools/get_micromamba.py .bootstrap/micromamba
    conda_tool=$PWD/.bootstrap/micromamba/bin/micromamba
fi

export CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true
if [ ! -d "$prefix/conda-meta" ]; then
    "$conda_tool" env create --prefix "$prefix" --file environment.yml
elif "$python" -c "import sys; sys.exit(sys.version_info[:2] != ($(tr . , < .python-version)))"; then
    "$conda_tool" env update --prefix "$prefix" --file environment.yml
else
    echo "error: $prefix is not on Python $(cat .python-version); delete it and run again" >&2
    exit 1
fi

"$python" -m pip install --quiet --no-compile --editable '.[train,dask,onnx,openvino,dev]'
# escnn's py3nj needs Fortran and its lie_learn needs NumPy 1; both serve only 3-D groups.
# Ultralytics is a test oracle, whose opencv-python would overwrite the headless build.
"$python" -m pip install --quiet --no-compile --no-deps escnn==1.0.11 ultralytics ultralytics-thop

# Detectron2 has no build for this Python. FRED calls none of its compiled operators, so the Python
# files of another build suffice. An existing installation, such as a source build, is kept.
site=$("$python" -c "import sysconfig; print(sysconfig.get_path('purelib'))")
if ! "$python" -c "import importlib.util as u, sys; sys.exit(not u.find_spec('detectron2'))"; then
    download=$(mktemp -d)
    trap 'rm -r "$download"' EXIT
    "$conda_tool" create --quiet --prefix "$download/env" --override-channels --channel conda-forge \
        --no-deps 'detectron2=0.6=cpu_py312*'
    package=$download/env/lib/python3.12/site-packages/detectron2
    rm "$package"/_C.*
    touch "$package/_C.py"
    cp -RL "$package" "$site"
fi
if [ -f "$site/detectron2/_C.py" ]; then
    cp tools/detectron2_operators.py "$site/detectron2/_C.py"
fi

# This checks the installation, and compiles only the bytecode that FRED imports.
PYTHONDONTWRITEBYTECODE= "$python" -W ignore -c "import fred.pipelines.train, fred.pipelines.export"
