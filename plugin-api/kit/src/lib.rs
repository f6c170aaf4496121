//! All that a vendor needs to ship an NCCL net plugin under its own name.
//!
//! Implement [`Fabric`] to find devices and open links, and [`Link`] to move bytes. Then name the
//! plugin, in a crate of type `cdylib`:
//!
//! ```
//! # use weft_sim::Sim as Acme;
//! weft_kit::export_plugin!("acme", Acme);
//! ```
//!
//! The library then has NCCL's ABI from v6 to v12, matching, a registration cache, striping,
//! failover and metrics. `weft new acme` writes such a crate, with a working fabric to replace.
//!
//! # Finding devices
//!
//! [`Fabric::open`] reads its [`settings!`], and says in a [`Report`] what it decided. An [`Error`]
//! names its cause and the next step. Both reach NCCL's log.
//!
//! ```
//! use weft_kit::settings::{Count, NameFilter};
//! use weft_kit::{Device, Env, Report, Result, Verdict, error, settings};
//!
//! settings! {
//!     struct Settings {
//!         /// The cards to use.
//!         cards: Option<NameFilter> = ("ACME_CARDS", "auto"),
//!         /// The speed of each card in Gbit/s.
//!         speed: Count<1, 800> = ("ACME_SPEED", "400"),
//!     }
//! }
//!
//! fn find(env: &Env, report: &mut Report) -> Result<Vec<Device>> {
//!     let (settings, mut devices) = (Settings::read(env)?, Vec::new());
//!     for name in ["acme0", "acme1"] {
//!         if settings.cards.as_ref().is_some_and(|cards| !cards.allows(name, None)) {
//!             report.add(Verdict::Skipped, name, "ACME_CARDS leaves it out");
//!             continue;
//!         }
//!         let mut device = Device::new(name);
//!         device.speed_mbps = settings.speed.0 as u32 * 1000;
//!         device.pci_path = weft_kit::pci_function(format!("/sys/class/acme/{name}/device"));
//!         devices.push(device);
//!     }
//!     if devices.is_empty() {
//!         return Err(error!(Usage, "no card is usable; check ACME_CARDS"));
//!     }
//!     Ok(devices)
//! }
//!
//! let env = Env::default().with("ACME_CARDS", "^acme0");
//! assert_eq!(find(&env, &mut Report::default())?[0].name, "acme1");
//! # Ok::<(), weft_kit::Error>(())
//! ```
//!
//! # What the engine asks of a link
//!
//! It exposes a receive buffer, tells the sender its [`Target`] in a note, and puts the message
//! there. This makes the same calls, on two connected ends of any fabric:
//!
//! ```
//! use weft_kit::{Event, Link, Posted, Put, Result, Span};
//!
//! /// # Safety
//! /// Both spans stay valid until this succeeds or both links are dropped.
//! unsafe fn transfer<L: Link>(
//!     (dialled, source): (&mut L, Span<'_, L::Key>),
//!     (accepted, buffer): (&mut L, Span<'_, L::Key>),
//! ) -> Result<()> {
//!     let target = unsafe { accepted.expose(0, buffer) }?;
//!     let posted = unsafe { dialled.put(Put { op: 1, source, target, offset: 0, stamp: 2 }) }?;
//!     assert_eq!(posted, Posted::Yes, "an idle link has room");
//!     let (mut sent, mut landed) = (false, false);
//!     while !(sent && landed) {
//!         dialled.push()?;
//!         dialled.poll(&mut |event| sent |= event == Event::Sent(1))?;
//!         accepted.poll(&mut |event| landed |= matches!(event, Event::Landed { stamp: 2, .. }))?;
//!     }
//!     accepted.withdraw(0);
//!     Ok(())
//! }
//! ```

#[doc(inline)]
pub use weft_core::fabric::{
    Address, Event, Fabric, Link, NOTE_BYTES, Posted, Put, Reach, Readiness, SLOTS, Span, Target,
    Tuning, WireCounts,
};
#[doc(inline)]
pub use weft_core::{
    CloseOnFork, Context, Device, DeviceId, DmaBuf, Env, Error, ErrorKind, Finding, LINE, Memory,
    MemoryKind, Qos, Report, Result, Verdict, copy_in_order, error, guid_on_this_host, info,
    pci_function, settings, spawn, warn, wire,
};
#[doc(inline)]
pub use weft_export::export_plugin;
