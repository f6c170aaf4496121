//! What the C template leaves out of the table, and a vendor's mistakes in it.

use super::{connect, dmabuf_of, tool, with_plugin};
use crate::support::{assert_says, run, weft};
use std::fs;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use weft_core::transport::{Buffer, Connection, Transport};
use weft_core::{DmaBuf, Memory, MemoryKind};
use weft_testing::traffic::{finish, lend, until};

fn link(folder: &Path, compiler: &str, source: &Path) -> PathBuf {
    let script = format!(
        r#"{compiler} -Wall -Werror -fPIC -shared -o plugin.so -I "$1" "$2" \
           $(pkg-config --cflags --libs weft-kit)"#
    );
    let template = weft_testing::root().join("cli/templates/c/src");
    run(tool("sh", folder).args(["-c", &script, "sh"]).args([&template, source])).exits(0);
    folder.join("plugin.so")
}

fn variants(folder: &Path) -> PathBuf {
    link(folder, "cc", &weft_testing::root().join("cli/tests/weft/kit/variants.c"))
}

#[test]
fn a_mistake_in_the_table_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let plugin = variants(folder.path());
    let check = |variable: &str, value: &str| {
        let mut check = weft("check --case message --plugin");
        run(check.arg(&plugin).env("VARIANT", "unregistered").env(variable, value))
    };
    check("VARIANT", "unregistered").exits(0);
    for (variant, status, message) in [
        ("future", 2, "has version 2 and libweft-kit.a has 1"),
        ("no-tell", 2, "needs the function tell"),
        ("no-flush", 2, "lo reaches GPU memory, so the fabric's table needs flush"),
        ("twins", 2, "device 1 needs a name of its own"),
        ("positive", 2, "open returned 19; it must return 0 or a negative errno"),
        ("unexplained", 2, "open: No such device"),
        ("long-address", 1, "an address of 89 bytes"),
    ] {
        let ran = check("VARIANT", variant).exits(status);
        assert_says(&(ran.stdout + &ran.stderr), &[message]);
    }
    assert_says(&check("NCCL_SOCKET_IFNAME", "^,").exits(2).stderr, &["=^, is not valid"]);
    assert_says(&check("NCCL_SOCKET_IFNAME", "=absent").exits(2).stderr, &["no IPv4 interface"]);
}

#[test]
fn the_header_serves_cpp() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("plugin.cpp");
    let text = r#"#include <weft_kit.h>
        static const WeftKitFabric table = {WEFT_KIT_VERSION};
        WEFT_KIT_PLUGIN("cpp", table);"#;
    fs::write(&source, text).unwrap();
    let ran = run(weft("check --plugin").arg(link(folder.path(), "g++ -pedantic", &source)));
    assert_says(&ran.exits(2).stderr, &["NET/cpp", "needs the function open"]);
}

fn on_gpu(end: &dyn Connection, bytes: &mut [u8]) -> Buffer {
    let file = dmabuf_of(bytes.len() as u64);
    let (buffer, dmabuf) = (lend(bytes), Some(DmaBuf { fd: file.as_fd(), offset: 0 }));
    let memory =
        Memory { address: buffer.address, len: buffer.len, kind: MemoryKind::Cuda, dmabuf };
    // SAFETY: the caller deregisters the bytes before it drops them.
    Buffer { region: Some(unsafe { end.register(memory) }.unwrap()), ..buffer }
}

#[test]
fn gpu_memory_is_registered_flushed_and_released_through_the_table() {
    with_plugin(variants, |plugin| {
        let (plugin, sender, receiver) = connect(plugin);
        let device = &plugin.devices()[0];
        assert_eq!((device.dmabuf, device.cuda, device.speed_mbps), (true, false, 400_000));
        // The fabric has two keys, so the second round needs those of the first.
        for _ in 0..2 {
            let (mut sent, mut received) = ([7; 256], [0; 256]);
            let (source, room) = (on_gpu(&*sender, &mut sent), on_gpu(&*receiver, &mut received));
            // SAFETY: both buffers outlive their requests and registrations.
            unsafe {
                let receive = until(|| receiver.receive(&[room])).unwrap();
                finish(&*sender, until(|| sender.send(&source)).unwrap()).unwrap();
                assert_eq!(finish(&*receiver, receive).unwrap(), 256);
                finish(&*receiver, receiver.flush(&[room]).unwrap().unwrap()).unwrap();
                sender.deregister(source.region.unwrap()).unwrap();
                receiver.deregister(room.region.unwrap()).unwrap();
            }
            assert_eq!(received.iter().filter(|&&byte| byte == 7).count(), 255);
        }
    });
}
