# Makes `import habana_frameworks.torch` load the emulator in any Python that has hpu_tp. Usage: . env/emulator.sh
_face="$(dirname "${BASH_SOURCE:-$0}")/../hpu_tp/emulator/face"
# A copy of this file, or one sourced by plain sh, cannot find the emulator by its own path.
[ -d "$_face" ] || _face="$(python -c 'from hpu_tp.emulator import FACE; print(FACE)')" || return 1
_face="$(CDPATH= cd "$_face" >/dev/null && pwd)" || return 1
case "${PYTHONPATH:-}:" in "$_face":*) ;; *) export PYTHONPATH="$_face${PYTHONPATH:+:$PYTHONPATH}" ;; esac
unset _face
export PT_HPU_LAZY_MODE="${PT_HPU_LAZY_MODE:-1}"
export PT_HPU_ENABLE_LAZY_COLLECTIVES="${PT_HPU_ENABLE_LAZY_COLLECTIVES:-true}"
export GLOO_SOCKET_IFNAME="${GLOO_SOCKET_IFNAME:-lo}"
