# Gaudi in compile mode. Usage: . env/gaudi-compile.sh
export PT_HPU_LAZY_MODE=0
export PT_HPU_ENABLE_LAZY_COLLECTIVES=false
[ -n "${HPU_TP_PLAN:-}" ] || export HPU_TP_MODE="${HPU_TP_MODE:-safe}" # The vLLM plugin needs a mode or a plan.
