# Sourced by the scripts beside it. `use_environment [EXTRAS [VENV CONSTRAINTS]]` makes the virtual
# environment if need be, and enters it. By default that is .venv, from constraints.txt.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local extras=${1:-} venv=${2:-$ROOT/.venv} constraints=${3:-constraints.txt} wanted stamp
    wanted=$({ echo "$ROOT"; cat "$ROOT/pyproject.toml" "$ROOT/$constraints"; } | cksum)
    stamp=$venv/installed${extras:+-$extras}
    if ! grep -qsxF "$wanted" "$stamp" "$venv/installed-dev"; then
        echo "Installing persistor${extras:+[$extras]} into $venv; this takes a few minutes." >&2
        "$venv/bin/python" -m pip --version >/dev/null 2>&1 || "$(find_python)" -m venv "$venv"
        (cd "$ROOT" && "$venv/bin/python" -m pip install --quiet --constraint "$constraints" \
            --editable ".${extras:+[$extras]}")
        echo "$wanted" >"$stamp"
    fi
    export PATH=$venv/bin:$PATH
}

find_python() {
    local python
    for python in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$python" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    echo "persistor needs Python 3.11, 3.12 or 3.13. Install it, or set PYTHON to its path." >&2
    echo false
}
