#!/bin/sh
# Builds the pulumi-kubernetes plugin from its Go module, once, and prints the folder that holds it.
#
# The module's own `main` embeds two generated files that it does not ship: the schema, for generating SDKs,
# and a mapping for converting Terraform. Updates need neither, so this `main` serves the provider without them.
set -eu
. "$(dirname "$0")/once.sh"

provider=github.com/pulumi/pulumi-kubernetes/provider/v4/pkg/provider
version=v4.0.0-20260115033456-f47bc2d6f199

build() {
    cat >main.go <<EOT
package main

import "$provider"

func main() { provider.Serve("kubernetes", "4.25.0", []byte("{}"), []byte("{}")) }
EOT
    go get "$provider@$version"
    # It is only for tests, so the compiler need not spend time on optimising it.
    go build -o pulumi-resource-kubernetes -gcflags 'all=-N -l -dwarf=false' -ldflags '-s -w'
}

build_once "the Kubernetes plugin" "kubernetes-$version" pulumi-resource-kubernetes
