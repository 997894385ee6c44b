# Completion of horovodrun for bash. It does not need the bash-completion package.
# shellcheck shell=bash

# Adds to `words` those up to the cursor, as horovodrun gets them. Bash also splits at = : and @.
_horovodrun_join_words() {
  local rest=${COMP_LINE:0:COMP_POINT} index word blanks
  for ((index = 0; index <= COMP_CWORD; index++)); do
    blanks=${rest%%[![:space:]]*}
    rest=${rest:${#blanks}}
    word=${rest:0:${#COMP_WORDS[index]}}
    rest=${rest:${#word}}
    if [[ $blanks || $index == 0 ]]; then words+=("$word"); else words[-1]+=$word; fi
  done
}

# _horovodrun_offer <what was typed> <kind> [<choice>...]
_horovodrun_offer() {
  local item=${1##*,} IFS=$' \t\n' interfaces
  case $2 in
    choice) mapfile -t COMPREPLY < <(compgen -W "${*:3}" -- "$1") ;;
    file) compopt -o default ;;
    directory) compopt -o dirnames ;;
    command)
      compopt -o default
      [[ $1 == */* ]] || mapfile -t COMPREPLY < <(compgen -c -- "$1")
      ;;
    host)
      compopt -o nospace
      mapfile -t COMPREPLY < <(compgen -P "${1%"$item"}" -A hostname -- "$item")
      ;;
    interface)
      interfaces=(/sys/class/net/*)
      mapfile -t COMPREPLY < <(compgen -P "${1%"$item"}" -W "${interfaces[*]##*/}" -- "$item")
      ;;
  esac
}

_horovodrun() {
  # For each name: how many values it takes, and what to offer for them.
  local -A options=(
    # @OPTIONS@
  )
  local words=() option=() word name due=0 place=options
  COMPREPLY=()
  _horovodrun_join_words

  for word in "${words[@]:1:${#words[@]}-2}"; do
    if ((due > 0)); then
      due=$((due - 1))
    elif [[ $place == options && $word == -- ]]; then
      place=variables
    elif [[ $place == options && $word == -* ]]; then
      # An exact name, or else one that it abbreviates.
      for name in "$word" "${!options[@]}"; do
        [[ $name == "$word"* && ${options[$name]-} ]] || continue
        IFS=' ' read -ra option <<<"${options[$name]}"
        due=${option[0]}
        break
      done
    elif [[ $word =~ ^[^=/]+= ]]; then
      place=variables
    else
      _horovodrun_offer "$2" file
      return
    fi
  done

  word=${words[-1]}
  if ((due > 0)); then
    _horovodrun_offer "$2" "${option[@]:1}"
  elif [[ $place == options && $word == -*=* ]]; then
    IFS=' ' read -ra option <<<"${options[${word%%=*}]-0 other}"
    _horovodrun_offer "$2" "${option[@]:1}"
  elif [[ $place == options && $word == -* ]]; then
    _horovodrun_offer "$2" choice "${!options[@]}"
  elif [[ $word == *=* ]]; then
    _horovodrun_offer "$2" file
  else
    _horovodrun_offer "$2" command
  fi
}

complete -F _horovodrun horovodrun
