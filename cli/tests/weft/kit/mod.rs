//! The vendor kit, used as a vendor would: from `weft new` to a package.

mod generating;
mod projects;
mod table;

use crate::support::run;
use std::fs::File;
use std::os::fd::FromRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use weft_core::Qos;
use weft_core::transport::{Receiver, Sender, Transport};
use weft_foreign::Foreign;
use weft_testing::hosts::isolated_with;
use weft_testing::traffic::until;

/// Runs `weft new` with the words of `arguments` in `parent`, and returns the project's folder.
fn generate(parent: &Path, name: &str, arguments: &str) -> PathBuf {
    run(crate::support::weft(&format!("new {name} {arguments}")).current_dir(parent)).exits(0);
    parent.join(name)
}

/// A build tool, with the shipped `weft` and C kit at hand.
fn tool(program: &str, folder: &Path) -> Command {
    let path = std::env::var("PATH").unwrap();
    let path = format!("{}:{path}", weft_testing::shipped("bin").display());
    let mut command = Command::new(program);
    command.current_dir(folder).env("PATH", path).env("NCCL_SOCKET_IFNAME", "=lo");
    command.env("PKG_CONFIG_PATH", weft_testing::shipped("lib/pkgconfig"));
    // The make that runs these tests must not steer the project's.
    command.env_remove("MAKEFLAGS").env_remove("MAKELEVEL");
    command
}

/// Runs the rest of the calling test in a process and a network of its own, on the plugin that
/// `build` makes beforehand in an empty folder outside the workspace.
fn with_plugin(build: impl FnOnce(&Path) -> PathBuf, test: impl FnOnce(&Path)) {
    let folder = tempfile::tempdir().unwrap();
    assert!(!folder.path().starts_with(weft_testing::root()));
    isolated_with(
        |command| _ = command.env("TEST_PLUGIN", build(folder.path())),
        || test(std::env::var_os("TEST_PLUGIN").unwrap().as_ref()),
    );
}

/// Loads `plugin` here, and connects its first device to itself.
fn connect(plugin: &Path) -> (Foreign, Box<dyn Sender>, Box<dyn Receiver>) {
    // SAFETY: the test built the plugin, and has this process to itself.
    let plugin = unsafe { Foreign::load(plugin, None) }.unwrap();
    let (mut listener, mut handle) = plugin.listen(0).unwrap();
    let sender = until(|| plugin.connect(0, &mut handle, Qos::default())).unwrap();
    let receiver = until(|| listener.accept()).unwrap();
    (plugin, sender, receiver)
}

/// Stands in for a dma-buf, which only a driver can make. Like one, it is a descriptor with a size.
fn dmabuf_of(len: u64) -> File {
    // SAFETY: the name is a C string, and nothing else owns the new descriptor.
    let file = unsafe {
        let fd = libc::memfd_create(c"dma-buf".as_ptr(), libc::MFD_CLOEXEC);
        assert!(fd >= 0);
        File::from_raw_fd(fd)
    };
    file.set_len(len).unwrap();
    file
}
