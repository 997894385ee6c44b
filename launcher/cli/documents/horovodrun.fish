# Completion of horovodrun for fish.

set -g __horovodrun_names
set -g __horovodrun_value_counts

# __horovodrun_add <name> <how many values it takes> <arguments of complete>...
function __horovodrun_add
    set -a __horovodrun_names $argv[1]
    set -a __horovodrun_value_counts $argv[2]
    set -l style -o
    string match -q -- '--*' $argv[1]; and set style -l
    complete -c horovodrun -n 'not __horovodrun_after_options >/dev/null' \
        $style (string trim -l -c - -- $argv[1]) $argv[3..]
end

# Prints the finished words that follow the options. Fails while more options may come.
function __horovodrun_after_options
    set -l words (commandline -opc)[2..]
    while string match -q -- '-*' "$words[1]"
        set -l word $words[1]
        set -e words[1]
        if test "$word" = --
            string join \n -- $words
            return 0
        end
        # An exact name, or else one that it abbreviates.
        contains -- $word $__horovodrun_names
        or set word (string match -- "$word*" $__horovodrun_names)[1]
        if set -l index (contains -i -- "$word" $__horovodrun_names)
            set words $words[(math 1 + $__horovodrun_value_counts[$index])..]
        end
    end
    string join \n -- $words
    set -q words[1]
end

function __horovodrun_complete_command
    set -l words (__horovodrun_after_options)
    while string match -qr -- '^[^=/]+=' "$words[1]"
        set -e words[1]
    end
    set -l line (string escape -- $words) (commandline -ct)
    complete --do-complete="$line"
end

complete -c horovodrun -xa '(__horovodrun_complete_command)'
# @OPTIONS@
