# Completion for csbx-runtime. Where it offers nothing, the shell offers files.

_csbx_runtime_describe() {
	flags='' valued='' words='' ids=false
	case $1 in
	# CASES
	esac
}

_csbx_runtime() {
	local current=${COMP_WORDS[COMP_CWORD]} flags valued words ids verb='' pending='' operands=0 word i
	COMPREPLY=()
	_csbx_runtime_describe ''
	for ((i = 1; i < COMP_CWORD; i++)); do
		word=${COMP_WORDS[i]}
		if [[ $word == -- ]]; then
			return
		elif [[ $word == [=:] ]]; then
			# The shell splits --flag=value and HOST:PORT into three words.
			pending=${pending:-$word}
		elif [[ -n $pending ]]; then
			pending=''
		elif [[ " $valued " == *" $word "* ]]; then
			pending=$word
		elif [[ $word != -* && -z $verb ]]; then
			verb=$word
			_csbx_runtime_describe "$verb"
		elif [[ $word != -* ]]; then
			operands=$((operands + 1))
		fi
	done
	[[ $current != "=" ]] || current=''
	case $pending in
	--vmm) words='firecracker qemu' ;;
	--profile) words='PROFILES' ;;
	--log-format) words='text json' ;;
	--format | -f) words='table json' ;;
	?*) return ;;
	*)
		if [[ $current == -* ]]; then
			words=$flags
		elif ((operands > 0)); then
			return
		elif $ids; then
			words=$(csbx-runtime list --quiet 2>/dev/null)
		fi
		;;
	esac
	COMPREPLY=($(compgen -W "$words" -- "$current"))
}

complete -o default -F _csbx_runtime csbx-runtime
