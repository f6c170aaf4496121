//! A plugin that logs the calls that reach it and moves no data. It panics in the call that
//! `PANIC_IN` names, and fails in the one that `FAIL_IN` names.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use weft_core::transport::*;
use weft_core::{Device, DeviceId, Env, Memory, Qos, Report, Result, Verdict, error, info, lock};

weft_export::export_plugin!("scripted", open = open);

static SCRIPT: OnceLock<Env> = OnceLock::new();

fn enter(call: &str) -> Result<()> {
    SCRIPT.get().map_or(Ok(()), |script| follow(script, call))
}

fn follow(script: &Env, call: &str) -> Result<()> {
    assert!(script.get("PANIC_IN") != Some(call), "scripted panic in {call}");
    if script.get("GETENV_IN") == Some(call) {
        info!("{:?}", std::env::var_os("HOME"));
    }
    match script.get("FAIL_IN") == Some(call) {
        true => Err(error!(Remote, "scripted failure in {call}: 100%s%n")),
        false => Ok(()),
    }
}

fn open(env: &Env, report: &mut Report) -> Result<Box<dyn Transport>> {
    report.add(Verdict::Skipped, "port9", "it is down").remedy("bring it up");
    follow(env, "open")?;
    SCRIPT.get_or_init(|| env.clone());
    let mut devices: Vec<_> = (0..8).map(|port| Device::new(format!("port{port}"))).collect();
    for (port, device) in devices.iter_mut().enumerate() {
        let own = Some(format!("/sys/devices/card{port}").into());
        device.pci_path = match env.get("PLACES") {
            Some("virtual") => None,
            Some("one-function") => Some("/sys/devices/card".into()),
            _ => own,
        };
    }
    (devices[6].cuda, devices[6].dmabuf) = (true, true);
    let card = &mut devices[7];
    (card.cuda, card.dmabuf, card.force_flush) = (true, true, true);
    (card.guid, card.port, card.speed_mbps, card.latency_us) =
        (0x1122334455667788, 2, 400_000, 3.0);
    card.max_message = 1 << 40;
    Ok(Box::new(Scripted(Mutex::new(devices))))
}

struct Scripted(Mutex<Vec<Device>>);

impl Transport for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn devices(&self) -> Vec<Device> {
        lock(&self.0).clone()
    }

    fn fuse(&self, members: &[DeviceId]) -> Result<DeviceId> {
        enter("fuse")?;
        let mut devices = lock(&self.0);
        devices.push(Device::new(format!("{members:?}")));
        Ok(devices.len() - 1)
    }

    fn listen(&self, device: DeviceId) -> Result<(Box<dyn Listener>, Handle)> {
        enter("listen")?;
        info!("listening on {device}");
        Ok((Box::new(Door(device)), [1; _]))
    }

    fn connect(&self, _: DeviceId, _: &mut Handle, qos: Qos) -> Result<Option<Box<dyn Sender>>> {
        enter("connect")?;
        info!("connecting with class {:?}", qos.traffic_class);
        Ok(Some(Box::new(End::default())))
    }

    fn settle(&self) {
        _ = enter("settle");
        info!("settling");
    }
}

struct Door(DeviceId);

impl Listener for Door {
    fn accept(&mut self) -> Result<Option<Box<dyn Receiver>>> {
        enter("accept")?;
        Ok(Some(Box::new(End::default())))
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        info!("no longer listening on {}", self.0);
        _ = enter("unlisten");
    }
}

/// Finishes each request at once, with the length of the latest send.
#[derive(Default)]
struct End(AtomicUsize);

const LAST: Request = Request(Request::LIMIT as u16 - 1);

impl Connection for End {
    unsafe fn register(&self, memory: Memory<'_>) -> Result<Region> {
        enter("register")?;
        let offset = memory.dmabuf.map(|dmabuf| dmabuf.offset);
        info!("registering {} bytes of {:?} at offset {offset:?}", memory.len, memory.kind);
        Ok(Region(NonNull::dangling()))
    }

    unsafe fn deregister(&self, _: Region) -> Result<()> {
        info!("deregistering");
        enter("deregister")
    }

    fn test(&self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        enter("test")?;
        assert_eq!(request, LAST);
        sizes[0] = self.0.load(Relaxed);
        Ok(Some(1))
    }
}

impl Sender for End {
    unsafe fn send(&self, buffer: &Buffer) -> Result<Option<Request>> {
        enter("send")?;
        self.0.store(buffer.len, Relaxed);
        Ok(Some(LAST))
    }
}

impl Receiver for End {
    unsafe fn receive(&self, _: &[Buffer]) -> Result<Option<Request>> {
        enter("receive").map(|()| Some(LAST))
    }

    unsafe fn flush(&self, group: &[Buffer]) -> Result<Option<Request>> {
        enter("flush").map(|()| (group[0].len > 0).then_some(LAST))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        _ = enter("close");
    }
}
