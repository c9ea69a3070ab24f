# The script `build` in this folder stages the files, defines the project_* macros, and builds this spec.
# The spec uses no macros of a particular distribution, so that it builds the same on all of them.

# The files are final: no stripping, no new bytecode, no edited #! lines, no debug package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# EL 8 can read this compression and this digest, also in FIPS mode.
%global _binary_payload w6.gzdio
%global _binary_filedigest_algorithm 8
%global _buildhost localhost

Name: gpu-health-exporter
Version: %{project_version}
Release: %{project_release}
Summary: Prometheus exporter for the health of NVIDIA GPUs
Group: System/Monitoring
License: %{project_licence}
%{?project_address:URL: %{project_address}}

# The package's Python and libraries are private, so other packages must not use them to satisfy a dependency.
AutoReqProv: no
Requires: glibc >= 2.28
Requires: libgcc
# The Slurm hooks need these programs.
Requires: coreutils findutils sed /usr/bin/logger
Requires(pre): shadow-utils

%description
Says for each GPU whether a new process can use it, why not, and what fixes it.
It includes its own Python. It does not depend on the NVIDIA driver, so it can
report a missing driver.

%install
mkdir -p '%{buildroot}'
cp -a '%{staged}/.' '%{buildroot}'

%pre
getent group %{name} >/dev/null || groupadd --system %{name}
getent passwd %{name} >/dev/null ||
  useradd --system --gid %{name} --home-dir /var/lib/%{name} --no-create-home --shell /sbin/nologin %{name}

%post
# As is usual on EL, the site's presets decide whether a new service is enabled, and the package does not start it.
if [ "$1" -eq 1 ]; then
  systemctl --no-reload preset %{name}.service >/dev/null 2>&1 || :
fi
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
fi

%preun
if [ "$1" -eq 0 ]; then
  systemctl --no-reload disable %{name}.service >/dev/null 2>&1 || :
  if [ -d /run/systemd/system ]; then
    systemctl stop %{name}.service || :
  fi
fi

%postun
# On an upgrade, the old daemon keeps answering until this point. A removal keeps the system user and the history.
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload || :
  [ "$1" -eq 0 ] || systemctl try-restart %{name}.service || :
fi

%files
%defattr(-,root,root,-)
%dir /etc/%{name}
%config(noreplace) /etc/%{name}/config.yml
/usr/bin/%{name}
/usr/lib/%{name}
/usr/lib/systemd/system/%{name}*
/usr/share/%{name}
%doc /usr/share/doc/%{name}
%license /usr/share/licenses/%{name}
# The shells may not be installed, so this package shares the ownership of their folders.
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
