# The file systems on which a Landlock rule can grant nothing. The cloud kernel has neither 9p nor eCryptfs.
# It also has gVisor, which must be refused.
in_root apt-get update
in_root apt-get install --yes --no-install-recommends linux-image-6.12-amd64 diod bindfs ecryptfs-utils runsc
# This kernel has the root disk's drivers only as modules.
echo MODULES=list >"$root/etc/initramfs-tools/conf.d/small"
printf '%s\n' nvme ext4 crc32c_generic >>"$root/etc/initramfs-tools/modules"
kernel=$(ls "$root/boot" | sed -n 's/^vmlinuz-//p' | grep -v cloud)
in_root mkinitramfs -o /initrd "$kernel"
mv "$root/initrd" "$out/initrd-6.12"
mv "$root/boot/vmlinuz-$kernel" "$out/vmlinuz-6.12"
