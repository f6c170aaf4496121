//! The functions that a vendor's code calls. Their comments are written for a reader of C.
#![expect(clippy::missing_safety_doc, reason = "the crate's comment states it for all")]

use crate::{status, table};
use std::any::Any;
use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use weft_core::fabric::Event;
use weft_core::settings::{NameFilter, Value};
use weft_core::{Env, Error, error, info, warn};

/// Collects the devices during `open`.
pub struct Setup<'a> {
    pub(crate) env: &'a Env,
    pub(crate) devices: Vec<weft_core::Device>,
    /// The first mistake, which fails `open` whatever that returns.
    pub(crate) mistake: Option<Error>,
}

/// Takes a link's events during `poll`. Reporting one never calls back into the fabric.
pub struct Events<'a> {
    pub(crate) sink: &'a mut dyn FnMut(Event<'_>),
    /// A panic cannot unwind through C, so it waits here until `poll` has returned.
    pub(crate) panic: Option<Box<dyn Any + Send>>,
}

impl Events<'_> {
    #[inline]
    fn report(&mut self, event: Event<'_>) {
        if self.panic.is_none() {
            self.panic = catch_unwind(AssertUnwindSafe(|| (self.sink)(event))).err();
        }
    }
}

unsafe fn c_bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the vendor passes C strings.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the vendor passes C strings.
    String::from_utf8_lossy(unsafe { c_bytes(text) }).into_owned()
}

unsafe fn bytes<'a>(start: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the vendor passes `len` readable bytes. C allows NULL for none.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start.cast(), len) } }
}

/// Adds a copy of a device. Devices are numbered from 0 in the order of these calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_add_device(setup: &mut Setup, device: &table::Device) {
    // SAFETY: both are C strings or NULL.
    let (name, link) = unsafe { (string(device.name), c_bytes(device.sysfs_path)) };
    if name.is_empty() || setup.devices.iter().any(|known| known.name == name) {
        let index = setup.devices.len();
        let mistake = error!(Internal, "device {index} needs a name of its own, not {name:?}");
        setup.mistake.get_or_insert(mistake);
    }
    let mut added = weft_core::Device::new(name);
    added.pci_path = weft_core::pci_function(OsStr::from_bytes(link));
    if device.speed_mbps != 0 {
        added.speed_mbps = device.speed_mbps;
    }
    (added.guid, added.port, added.latency_us) = (device.guid, device.port, device.latency_us);
    (added.cuda, added.dmabuf) = (device.cuda, device.dmabuf);
    added.force_flush = device.force_flush;
    setup.devices.push(added);
}

/// A `guid` for a card that has none of its own. It differs between hosts, and all processes of one
/// host get the same for one `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_guid_on_this_host(name: *const c_char) -> u64 {
    // SAFETY: it is a C string or NULL.
    weft_core::guid_on_this_host(&unsafe { string(name) })
}

/// Whether the list in the environment variable `variable` allows a device. It has the grammar of
/// NCCL_SOCKET_IFNAME, or of NCCL_IB_HCA unless `port` is -1. An unset variable allows all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_allows(
    setup: &mut Setup,
    variable: *const c_char,
    name: *const c_char,
    port: c_int,
) -> bool {
    // SAFETY: both are C strings or NULL.
    let (variable, name) = unsafe { (string(variable), string(name)) };
    let Some(list) = setup.env.get(&variable) else { return true };
    let filter = NameFilter::parse(list);
    if filter.is_none() {
        let expected = NameFilter::expected();
        let mistake = error!(Usage, "{variable}={list} is not valid: expected {expected}");
        setup.mistake.get_or_insert(mistake);
    }
    filter.is_some_and(|filter| filter.allows(&name, port.try_into().ok()))
}

/// Reports the peer's next note.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_note(events: &mut Events, note: *const c_void, len: usize) {
    // SAFETY: the note stays readable during the call.
    events.report(Event::Note(unsafe { bytes(note, len) }));
}

/// Reports that a put no longer reads its source.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_sent(events: &mut Events, op: u32) {
    events.report(Event::Sent(op));
}

/// Reports that all the bytes of one of the peer's puts are in place.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_landed(events: &mut Events, stamp: u32, len: usize) {
    events.report(Event::Landed { stamp, len });
}

/// Reports that a flush is done.
#[unsafe(no_mangle)]
pub extern "C" fn weft_kit_flushed(events: &mut Events, op: u32) {
    events.report(Event::Flushed(op));
}

/// Copies into an exposed host buffer so that the GPU sees no flag before the data that it guards,
/// which `memcpy` does not promise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_copy_in_order(to: *mut c_void, from: *const c_void, len: usize) {
    // SAFETY: as for `memcpy`, both ranges hold `len` bytes.
    unsafe { weft_core::copy_in_order(bytes(from, len), to.cast()) }
}

/// Writes a line to NCCL's log: a warning, or else one that shows under NCCL_DEBUG=INFO.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_log(warning: bool, message: *const c_char) {
    // SAFETY: it is a C string or NULL.
    let message = unsafe { string(message) };
    if warning { warn!("{message}") } else { info!("{message}") }
}

/// Returns `-error`, and says what failed, for use as `return weft_kit_fail(EIO, "...")`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weft_kit_fail(error: c_int, message: *const c_char) -> c_int {
    // SAFETY: it is a C string or NULL.
    status::explain(error, unsafe { string(message) });
    error.wrapping_neg()
}
