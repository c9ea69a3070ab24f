# shellcheck shell=bash
# These functions are shared by the builds of the .deb and the RPM.
name=gpu-health-exporter

# field SITE_PACKAGES HEADER: prints a field of the installed wheel's metadata, which comes from pyproject.toml.
# It prints nothing if the field is not set.
field() {
  sed -n "/^\$/q; s/^$2 //p" "$1"/gpu_health_exporter-*.dist-info/METADATA
}

# copy_into DIR PATH... [FIND'S TESTS]: copies the files under each PATH into DIR, except Python files.
copy_into() {
  mkdir -p "$1"
  find "${@:2}" -type f -not -name '*.py' -not -name '*.pyc' -exec cp --parents -t "$1" {} +
}

# lay_out ROOT UNITS_FOLDER: installs everything except the program under ROOT.
# The files come from the current folder, which is the repository or the unpacked archive.
lay_out() {
  install -D -m 644 -t "$1$2" systemd/*
  install -D -m 644 -t "$1/etc/$name" examples/config.yml
  copy_into "$1/usr/share/doc/$name" README.md docs examples
  copy_into "$1/usr/share/$name" slurm node-problem-detector prometheus/*.yml grafana/{,provisioning/}dashboards
}

# add_completion ROOT ZSH_FOLDER COMMAND...: installs the completion scripts that COMMAND prints for each shell.
add_completion() {
  local shell
  local -A files=(
    [bash]=/usr/share/bash-completion/completions/$name
    [fish]=/usr/share/fish/vendor_completions.d/$name.fish
    [zsh]=$2/_$name
  )
  for shell in "${!files[@]}"; do
    mkdir -p "$(dirname "$1${files[$shell]}")"
    "${@:3}" completion "$shell" >"$1${files[$shell]}"
  done
}
