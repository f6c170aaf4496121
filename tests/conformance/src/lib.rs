//! Checks that a [`Transport`], or a plugin's file, does what NCCL needs of it.
//!
//! A case runs both ends of its connections in the calling process. It does not survive a crash or
//! a call that never returns, and a failed case leaks what it opened, so `weft check` gives each
//! one a process of its own. A transport's own tests can run them directly:
//!
//! ```no_run
//! # fn open() -> weft_core::Result<Box<dyn weft_core::transport::Transport>> {
//! #     Err(weft_core::error!(System, "your transport opens here"))
//! # }
//! use weft_conformance::{Options, Outcome, Subject, cases};
//!
//! for case in cases().filter(|case| !case.needs_own_process) {
//!     let outcome = case.run(&Subject::linked(&open), &Options::default(), &|_step| {});
//!     assert!(!matches!(outcome, Outcome::Failed(_)), "{}: {outcome:?}", case.name);
//! }
//! ```

mod cases;
mod flow;
mod pages;
mod pattern;
mod rig;
pub mod traffic;

pub use cases::cases;
pub use pages::Pages;
pub use pattern::Pattern;

use std::{ffi::OsStr, time::Duration};
use weft_core::{DeviceId, MemoryKind, Result, transport::Transport};

/// What is checked.
pub struct Subject<'a>(Source<'a>);

enum Source<'a> {
    Linked(&'a dyn Fn() -> Result<Box<dyn Transport>>),
    Plugin { name: &'a OsStr, abi: Option<u32> },
}

impl<'a> Subject<'a> {
    /// The transport that `open` returns. The cases about the C interface are skipped.
    pub fn linked(open: &'a dyn Fn() -> Result<Box<dyn Transport>>) -> Self {
        Self(Source::Linked(open))
    }

    /// A plugin, by its path or name, through the ABI version `abi` or else its newest.
    ///
    /// # Safety
    /// The cases run the plugin's code in this process.
    pub unsafe fn plugin(name: &'a OsStr, abi: Option<u32>) -> Self {
        Self(Source::Plugin { name, abi })
    }
}

/// Fits the cases to a machine.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The device that connects and sends.
    pub send_device: DeviceId,
    /// The device that listens and receives.
    pub receive_device: DeviceId,
    /// The longest wait for one connection or message. Shorter waits are fractions of it.
    pub timeout: Duration,
    /// No message is longer.
    pub max_bytes: usize,
    /// What the buffers are registered as. They are always plain pages, so any kind but the host's
    /// is for an emulated NIC that takes them for GPU memory. Each receive is then flushed.
    pub memory: MemoryKind,
}

impl Default for Options {
    fn default() -> Self {
        let timeout = Duration::from_secs(10);
        let (max_bytes, memory) = (16 << 20, MemoryKind::Host);
        Self { send_device: 0, receive_device: 0, timeout, max_bytes, memory }
    }
}

/// How much a failure matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grade {
    /// NCCL relies on it in jobs that do nothing wrong.
    Required,
    /// Jobs run without it, until something else goes wrong.
    Robust,
}

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The subject did it all.
    Passed,
    /// What the subject did instead.
    Failed(String),
    /// Why the case does not apply.
    Skipped(String),
}

/// One behaviour to check.
#[derive(Clone, Copy)]
pub struct Case {
    /// Its name in `weft check --case`.
    pub name: &'static str,
    /// How much a failure matters.
    pub grade: Grade,
    /// What a subject that passes does.
    pub summary: &'static str,
    /// What becomes of an NCCL job on a subject that fails.
    pub consequence: &'static str,
    /// The later cases all rely on this behaviour, so after a failure they would only repeat it.
    pub is_foundation: bool,
    /// It counts or unloads what belongs to the whole process.
    pub needs_own_process: bool,
    body: fn(&rig::Rig<'_>) -> rig::Checked,
}

impl Case {
    /// Runs the case. `on_step` hears what it is about to do, in words that follow "while", at
    /// least once in each [`Options::timeout`] unless the subject blocks.
    pub fn run(&self, subject: &Subject<'_>, options: &Options, on_step: &dyn Fn(&str)) -> Outcome {
        let rig = rig::Rig::new(&subject.0, *options, on_step);
        match (self.body)(&rig) {
            Ok(()) => Outcome::Passed,
            Err(rig::Stop::Fault(fault)) => Outcome::Failed(fault),
            Err(rig::Stop::Error(error)) => {
                Outcome::Failed(format!("while {}: {error}", rig.last_step()))
            }
            Err(rig::Stop::Skip(reason)) => Outcome::Skipped(reason.into()),
        }
    }
}
