# shellcheck shell=bash
# The edits that the fixtures of tests/upgrade.rs hold. scripts/fixture makes them through a release, and the tests make
# them again in plain directories to compare with. A fixture never changes, so an edit here never does either.

# It compresses well, and yet a chunk that is read from the wrong place shows.
large_text() {
    awk -v word="$1" 'BEGIN { for (n = 0; n < 360000; n++) printf "%s %06d\n", word, n / 5000 }'
}

# This does not compress, so a search finds it in any file that holds it.
noise() {
    head -c 24000 /dev/zero | openssl enc -aes-128-ctr -K 00000000000000000000000000000000 -iv 00000000000000000000000000000000
}

# Usage: edit DIR NAME
edit() (
    cd "$1" || exit
    case $2 in
    first)
        mkdir docs many
        echo hello > docs/readme
        echo 'the first wording' > docs/notes
        echo 'soon gone' > docs/gone
        echo 'exit 0' > tool
        chmod +x tool
        ln -s docs link
        large_text early > large
        for n in {100..399}; do echo "$n" > "many/$n"; done
        ;;
    second)
        echo 'a later wording' > docs/notes
        echo changed > many/250
        noise > leaked
        mkdir empty
        ;;
    third)
        rm docs/gone leaked many/399
        large_text later > large
        ;;
    merged | rejected | freed) echo "$2 work" > "docs/$2" ;;
    open)
        echo 'open work' > docs/open
        echo proposed > many/300
        ;;
    unsaved)
        echo more >> docs/readme
        rm many/100
        mv tool docs/tool
        head -c 300000 /dev/zero > docs/draft
        # The rest of this file is still read from the store.
        echo patch | dd of=large bs=1 seek=3000000 conv=notrunc status=none
        ;;
    *) exit 1 ;;
    esac
)
