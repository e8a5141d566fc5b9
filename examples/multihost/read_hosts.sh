# Sourced by the scripts beside it. `read_hosts LIST` fills the arrays `names` and `counts`.
#
# LIST is HOST:PROCESSES entries between commas, spaces or lines, or a file of them. A # starts a
# comment.
# shellcheck shell=bash

read_hosts() {
    local list=$1 line entry entries number=0
    if [[ -f $list ]]; then list=$(<"$list"); fi
    # A comment ends at a lone carriage return too, or it would hide the hosts after it.
    list=${list//$'\r\n'/$'\n'}
    list=${list//$'\r'/$'\n'}
    names=() counts=()
    while IFS= read -r line; do
        number=$((number + 1))
        line=${line%%#*}
        while [[ $line =~ (.*)([[:space:]]:|:[[:space:]])(.*) ]]; do
            line=${BASH_REMATCH[1]}:${BASH_REMATCH[3]}
        done
        IFS=$', \t' read -ra entries <<<"$line"
        for entry in ${entries[@]+"${entries[@]}"}; do
            if [[ -z $entry ]]; then continue; fi
            if [[ ! $entry =~ ^([[:alnum:]_.@-]+):0*([1-9][0-9]{0,5})$ ]]; then
                printf '%s: expected HOST:PROCESSES, such as node0:8, or a file of them; ' "$0" >&2
                LC_ALL=C printf 'found %q on line %d of the hosts.\n' "$entry" "$number" >&2
                exit 2
            fi
            names+=("${BASH_REMATCH[1]}") counts+=("${BASH_REMATCH[2]}")
        done
    done <<<"${list#$'\xef\xbb\xbf'}"
    if ((${#names[@]} == 0)); then
        echo "$0: expected at least one HOST:PROCESSES, such as node0:8, found none." >&2
        exit 2
    fi
}
