#!/usr/bin/env bash
# Unpacks ROCm 7.2's hiprtc and runtime from Debian into FOLDER, with no root and no change to the system:
#   lib/         the libraries, so that FOLDER serves as ROCM_PATH
#   python/      an environment with PYTHON's packages, whose bin/python can load those libraries
#
# Usage: scripts/install_rocm7.sh FOLDER PYTHON
set -euo pipefail
folder=$(realpath -m "$1") python=$2
libraries=$folder/usr/lib/x86_64-linux-gnu
apt=$folder/apt

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | sed -n '\#/debian/$#p' | sort -u | head -n 1)
[[ $mirror ]] || { echo "apt has no Debian mirror among its sources"; exit 1; }

# An apt that believes that nothing is installed fetches every dependency, down to glibc.
mkdir -p "$apt"/{lists,archives}/partial
touch "$apt/status"
printf "deb [arch=amd64 signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n" \
  "$mirror" unstable "$mirror" experimental >"$apt/sources.list"
cat >"$apt/apt.conf" <<END
Dir::Etc { SourceList "$apt/sources.list"; SourceParts "-"; Preferences "-"; PreferencesParts "-"; };
Dir::State { Lists "$apt/lists"; status "$apt/status"; extended_states "$apt/extended_states"; };
Dir::Cache "$apt";
Dir::Cache::Archives "$apt/archives";
END
apt-get -c "$apt/apt.conf" -q update --error-on=any
apt-get -c "$apt/apt.conf" -q -y -t experimental install --download-only --no-install-recommends \
  'libhiprtc7=7.2.*' 'libamdhip64-7=7.2.*'
for package in "$apt"/archives/*.deb; do dpkg-deb --extract "$package" "$folder"; done
rm -r "$apt"
ln -s "$libraries" "$folder/lib"

# They need their own glibc, so Python starts under its loader. As sys.executable is this script, so do its children.
ask() { "$python" -c "import sys, sysconfig; print($1)"; }
"$python" -m venv --without-pip "$folder/python"
ask "f'import site; site.addsitedir({sysconfig.get_path(\"purelib\")!r})'" \
  >"$(echo "$folder"/python/lib/python*/site-packages)/packages.pth"
launcher=$folder/python/bin/python
binary=$(realpath "$launcher")
rm "$folder"/python/bin/*
printf '#!/usr/bin/env bash\nexec %q --library-path %q --argv0 %q %q "$@"\n' "$libraries/ld-linux-x86-64.so.2" \
  "$libraries:$(ask sys.base_prefix)/lib:/usr/lib/x86_64-linux-gnu" "$launcher" "$binary" >"$launcher"
chmod +x "$launcher"
"$launcher" -c 'import ctypes; ctypes.CDLL("libhiprtc.so.7")'
