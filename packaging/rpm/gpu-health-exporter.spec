# Built by the script beside it, which stages the files and defines the project_* macros.
# It uses no distribution's macros, so that it builds the same on any.

# The files are final: no stripping, no new bytecode, no edited #! lines, no debug package.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
# What EL 8 reads, in FIPS mode too.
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

# The Python and libraries inside are private: nothing else may be resolved against them.
AutoReqProv: no
Requires: glibc >= 2.28
Requires: libgcc
# For the Slurm hooks.
Requires: coreutils findutils sed /usr/bin/logger
Requires(pre): shadow-utils

%description
Says for each GPU whether a new process can use it, why not, and what fixes it.
It carries its own Python. It doesn't depend on the NVIDIA driver, whose
absence is one thing it reports.

%install
mkdir -p '%{buildroot}'
cp -a '%{staged}/.' '%{buildroot}'

%pre
getent group %{name} >/dev/null || groupadd --system %{name}
getent passwd %{name} >/dev/null ||
  useradd --system --gid %{name} --home-dir /var/lib/%{name} --no-create-home --shell /sbin/nologin %{name}

%post
# As is the custom on EL, the site's presets say whether a new service is enabled, and nothing starts it.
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
# On an upgrade the old daemon answers until here. The user and the cards' history outlast a removal.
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
# The shells need not be installed, so their folders are shared.
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
