#!/bin/sh
# Provides what pip cannot: `require.sh qemu`, `require.sh gcc`, or `require.sh venv PYTHON`.
# Installs it where apt can be used, saying so first. Elsewhere, prints the command to run.
set -eu

has() { command -v "$1" >/dev/null; }

stop() {
    echo "$1" >&2
    exit 1
}

# The packages to ask apt for. Of A/B it is A, unless apt can install only B.
chosen() {
    for package; do
        if [ "${package%/*}" != "$package" ] && ! can_install "${package%/*}" &&
            can_install "${package#*/}"; then
            package=${package#*/}
        fi
        printf ' %s' "${package%/*}"
    done
}

can_install() { apt-get install --simulate "$1" >/dev/null 2>&1; }

# apt_install WHAT PACKAGE...
apt_install() {
    what=$1
    shift
    sudo=
    if [ "$(id -u)" != 0 ]; then
        has sudo || stop "$what is missing. As root, run: apt-get install$(chosen "$@")"
        sudo=sudo
    fi
    echo "$what is missing. Installing it with ${sudo:+sudo }apt-get." >&2
    $sudo apt-get update -qq || echo "Going on with the package lists at hand." >&2
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $(chosen "$@")
}

require_qemu() {
    if has qemu-system-riscv64; then return; fi
    # A virtual package: Debian 12 has the program in qemu-system-misc, 13 in qemu-system-riscv.
    # On Ubuntu 26.04 two packages provide it, and apt will not choose.
    if has apt-get; then apt_install QEMU qemu-system-riscv64/qemu-system-riscv
    elif has dnf; then stop "QEMU is missing. Run: sudo dnf install qemu-system-riscv-core"
    elif has pacman; then stop "QEMU is missing. Run: sudo pacman -S qemu-system-riscv"
    elif has zypper; then stop "QEMU is missing. Run: sudo zypper install qemu-extra"
    elif has brew; then stop "QEMU is missing. Run: brew install qemu"
    else stop "QEMU is missing. Install it so that qemu-system-riscv64 is on PATH."
    fi
}

# Some tests build with Debian's RISC-V GCC, and others with the host's under its sanitizers.
require_gcc() {
    set --
    has riscv64-unknown-elf-gcc || set -- gcc-riscv64-unknown-elf
    gcc -fsyntax-only -include stdio.h -x c /dev/null 2>/dev/null || set -- "$@" gcc libc6-dev
    if [ $# = 0 ]; then return; fi
    has apt-get || stop "GCC is missing. Install your system's equivalent of: $*"
    apt_install GCC "$@"
}

require_venv() {
    has "$1" || stop "$1 was not found. Name Python 3.11 to 3.13 with: make PYTHON=python3.12"
    version=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    case $version in
        3.11 | 3.12 | 3.13) ;;
        *) stop "$1 is Python $version. Name one from 3.11 to 3.13 with: make PYTHON=python3.12" ;;
    esac
    if "$1" -c 'import ensurepip, venv' 2>/dev/null; then return; fi
    has apt-get || stop "$1 cannot make virtual environments. Install its ensurepip module."
    apt_install "Python's venv module" "python$version-venv"
}

case ${1-} in
    qemu) require_qemu ;;
    gcc) require_gcc ;;
    venv) require_venv "$2" ;;
    *) stop "usage: $0 qemu | gcc | venv PYTHON" ;;
esac
