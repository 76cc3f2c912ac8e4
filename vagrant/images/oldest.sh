# Debian 11's kernel, under Debian 12's programs, because agent-run needs Python 3.11.
add_release bullseye
in_root apt-get update
kernel=$(in_root apt-cache depends linux-image-cloud-amd64/bullseye-security | sed -n 's/.*Depends: //p')
in_root apt-get install --yes --no-install-recommends "$kernel"
mv "$root"/boot/vmlinuz-5.10.* "$out/vmlinuz-5.10"
