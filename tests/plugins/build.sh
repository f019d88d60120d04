#!/bin/sh
# Builds a current Pulumi CLI from its Go module, once, and prints the folder that holds it.
#
# The folder also gets the launcher of dynamic providers, which is all that inline programs need.
# Programs on disk also need pulumi-language-python, which is a Go module of its own and is not built
# here: put the conda-forge install (see gpufleet.tools) on PATH, after this folder. Without a language
# host on PATH, gpufleet passes this CLI over and uses the conda-forge one.
set -eu
. "$(dirname "$0")/once.sh"

version=v3.280.0
pkg=github.com/pulumi/pulumi/pkg/v3
sdk=github.com/pulumi/pulumi/sdk/v3

build() {
    # `go install` refuses a module that has replace directives, so it is a tool of an empty module.
    go get -tool "$pkg/cmd/pulumi@$version"
    go build -o pulumi -ldflags "-s -w -X $sdk/go/common/version.Version=$version" "$pkg/cmd/pulumi"

    sdk_folder=$(go list -m -f '{{.Dir}}' "$sdk")
    install -m 755 "$sdk_folder/python/dist/pulumi-resource-pulumi-python" "$bin"
}

build_once "the Pulumi CLI $version" "pulumi-$version" pulumi
