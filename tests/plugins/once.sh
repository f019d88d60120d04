# Sourced by the scripts that build a program from its Go module.

# build_once TITLE FOLDER PROGRAM: unless the cache's FOLDER has PROGRAM, calls the script's `build` in an empty
# Go module, where that leaves PROGRAM. Prints the folder that holds it, which `build` knows as $bin.
build_once() {
    case $(uname) in
    Darwin) cache=${XDG_CACHE_HOME:-$HOME/Library/Caches} ;;
    *) cache=${XDG_CACHE_HOME:-$HOME/.cache} ;;
    esac
    bin=$cache/gpufleet-test-plugins/$2/bin
    [ -x "$bin/$3" ] || build_into_bin "$1" "$3" >&2
    echo "$bin"
}

build_into_bin() {
    if ! command -v go >/dev/null; then
        echo "Building $1 needs Go. Install it and run this again."
        exit 1
    fi
    echo "Building $1. This takes some minutes, once."
    mkdir -p "$bin"
    work=$(mktemp -d "$bin/../work.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    trap 'exit 1' HUP INT TERM
    cd "$work"
    export GOWORK=off CGO_ENABLED=0
    go mod init plugins
    build
    # Last, and by a rename, because its presence means that the build is complete.
    mv "$2" "$bin"
}
