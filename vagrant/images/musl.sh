# Debian's Python and the libraries that agent-run needs, compiled against musl. Other programs keep glibc.
builder=$out/builder
cp -a "$root" "$builder"
echo "deb-src $mirror bookworm main" >>"$builder/etc/apt/sources.list"
unshare --mount-proc="$builder/proc" chroot "$builder" sh -ec '
    apt-get update
    apt-get install --yes --no-install-recommends musl-tools gperf xz-utils bzip2 tcl autoconf automake libtool libltdl-dev
    mkdir -p /source /opt/musl/include /opt/musl/lib && cd /source
    apt-get source --download-only zlib libffi libseccomp sqlite3 python3.11
    for archive in *.orig.tar.gz *.orig.tar.xz *.orig.tar.bz2; do
        [ ! -e "$archive" ] || { mkdir "${archive%%_*}" && tar -xf "$archive" -C "${archive%%_*}" --strip-components 1; }
    done
    ln -s /usr/include/linux /usr/include/asm-generic /usr/include/x86_64-linux-gnu/asm /usr/include/x86_64-linux-musl
    echo /opt/musl/lib >>/etc/ld-musl-x86_64.path
    export CC=musl-gcc CFLAGS=-O1 CPPFLAGS=-I/opt/musl/include LDFLAGS=-L/opt/musl/lib
    build() (
        cd "$1" && shift
        [ -e configure ] || autoreconf --install
        sh ./configure --prefix=/opt/musl "$@"
        make -j"$(nproc)"
        make install
    )
    build zlib
    build libffi --disable-static --disable-docs --disable-multi-os-directory
    build libseccomp --disable-static
    CFLAGS=-O0 build sqlite3 --disable-static --disable-tcl --disable-readline
    # Otherwise the build adds the directories of glibc to its search.
    sed -i "s/^ *self.add_multiarch_paths()$//" python3.11/setup.py
    sed -i "s/^if test x\$PLATFORM_TRIPLET != x && test x\$MULTIARCH != x; then/MULTIARCH=\$PLATFORM_TRIPLET; &/" python3.11/configure
    OPT=-DNDEBUG build python3.11 --build=x86_64-pc-linux-musl --without-ensurepip --disable-test-modules
    /opt/musl/bin/python3 -c "import ctypes, sqlite3, zlib"'

in_root apt-get update
in_root apt-get install --yes --no-install-recommends musl
cp -a "$builder/opt/musl" "$root/opt"
cp "$builder/etc/ld-musl-x86_64.path" "$root/etc"
rm -rf --one-file-system "$builder"
cp "$base/vmlinuz-6.12" "$out"
