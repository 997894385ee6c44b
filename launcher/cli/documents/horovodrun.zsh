#compdef horovodrun
# Completion of horovodrun for zsh.

local curcontext=$curcontext state state_descr line
local -A opt_args
local -a specs=(
  # @OPTIONS@
)

_arguments -C -S $specs '(-)*:: :->command' && return
[[ $state == command ]] || return

# Variables may come before the command.
while (( CURRENT > 1 )) && [[ $words[1] == [^=/]##=* ]]; do
  shift words
  (( CURRENT-- ))
done
_normal
