//! The transports under test.

use crate::cases::Outcome;
use crate::network::{Fault, is_guest};
use std::env;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use weft_testing::key_file;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Tcp,
    Libfabric,
    Ucx,
    Verbs,
    RustTemplate,
    CTemplate,
}

pub struct Subject {
    pub name: &'static str,
    pub kind: Kind,
    settings: &'static [(&'static str, &'static str)],
}

const RMA: (&str, &str) = ("WEFT_LIBFABRIC_TRANSFER", "rma");
const TAGGED: (&str, &str) = ("WEFT_LIBFABRIC_TRANSFER", "tagged");
/// A provider with no layer above it. In libfabric 2 it has taken the name `tcp`.
const NET: (&str, &str) = ("FI_PROVIDER", "net");

/// RxM fills 100 MB for each endpoint, which takes seconds when many cases do it at once.
const FEW_BUFFERS: (&str, &str) = ("FI_OFI_RXM_MSG_RX_SIZE", "128");
const VERBS_RXM: (&str, &str) = ("FI_PROVIDER", "verbs;ofi_rxm");
/// It needs its events turned off: Soft-RoCE repeats one that a card raises once, and UCX asserts.
const UCX_RC: (&str, &str) = ("UCX_TLS", "rc");
/// The software NIC, which takes the ranks' buffers for GPU memory and holds writes to them back.
const ON_GPU: (&str, &str) = ("STAND_IN_GPU", "peermem mapped");
/// The ranks send data that shrinks. Their links are slow, so the defaults compress it.
const COMPRESSIBLE: (&str, &str) = ("TEST_COMPRESSIBLE", "1");
/// Each rank is given the same key file.
const WITH_KEY: (&str, &str) = ("TEST_KEY", "1");

pub static SUBJECTS: &[Subject] = &[
    Subject { name: "tcp", kind: Kind::Tcp, settings: &[("WEFT_TCP_WORKERS", "0")] },
    Subject { name: "tcp_workers", kind: Kind::Tcp, settings: &[("WEFT_TCP_WORKERS", "2")] },
    Subject {
        name: "tcp_compressed",
        kind: Kind::Tcp,
        settings: &[("WEFT_TCP_WORKERS", "0"), COMPRESSIBLE],
    },
    Subject {
        name: "tcp_encrypted",
        kind: Kind::Tcp,
        settings: &[("WEFT_TCP_WORKERS", "2"), WITH_KEY, ("WEFT_COMPRESSION", "on"), COMPRESSIBLE],
    },
    Subject { name: "libfabric_tagged", kind: Kind::Libfabric, settings: &[NET, TAGGED] },
    Subject { name: "libfabric_rma", kind: Kind::Libfabric, settings: &[NET, RMA] },
    Subject {
        name: "libfabric_rxm",
        kind: Kind::Libfabric,
        settings: &[("FI_PROVIDER", "tcp;ofi_rxm"), FEW_BUFFERS],
    },
    Subject { name: "ucx", kind: Kind::Ucx, settings: &[("UCX_TLS", "tcp")] },
    Subject { name: "verbs", kind: Kind::Verbs, settings: &[] },
    Subject {
        name: "verbs_gpu",
        kind: Kind::Verbs,
        settings: &[ON_GPU, ("STAND_IN_HOST_FLUSH", "1"), ("TEST_GPU_MEMORY", "1")],
    },
    Subject { name: "libfabric_verbs", kind: Kind::Libfabric, settings: &[VERBS_RXM] },
    Subject {
        name: "ucx_verbs",
        kind: Kind::Ucx,
        settings: &[UCX_RC, ("UCX_IB_ASYNC_EVENTS", "n")],
    },
    Subject { name: "template_rust", kind: Kind::RustTemplate, settings: &[] },
    Subject { name: "template_c", kind: Kind::CTemplate, settings: &[] },
];

/// The project that `weft new` writes in C, built against the shipped kit.
static C_TEMPLATE: LazyLock<PathBuf> = LazyLock::new(|| {
    let parent =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("faults-{}", std::process::id()));
    let _ = std::fs::remove_dir_all(&parent);
    std::fs::create_dir_all(&parent).unwrap();
    let mut build = Command::new("sh");
    build.args(["-ec", "\"$0\" new acme --lang c && make -C acme"]).arg(weft_testing::program());
    build.env("PKG_CONFIG_PATH", weft_testing::shipped("lib/pkgconfig")).env_remove("MAKEFLAGS");
    let built = build.current_dir(&parent).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    parent.join("acme/build/libnccl-net-acme.so")
});

impl Subject {
    pub fn has_software_nic(&self) -> bool {
        self.settings.contains(&ON_GPU)
    }

    pub fn needs_guest(&self) -> bool {
        (self.kind == Kind::Verbs && !self.has_software_nic())
            || self.settings.iter().any(|it| [VERBS_RXM, UCX_RC].contains(it))
    }

    pub fn check_runnable(&self, case: &str) -> Outcome {
        if self.needs_guest()
            && self.kind != Kind::Verbs
            && !matches!(
                case,
                "killed_sender" | "killed_receiver" | "killed_in_the_middle_of_a_message"
            )
        {
            return Err("too slow under emulation; the same library runs it over sockets");
        }
        if self.needs_guest() && !is_guest() {
            return Err("it needs the emulated guest, where `make test-soft-roce` runs it");
        }
        Ok(())
    }

    pub fn check_sends_can_end_early(&self) -> Outcome {
        match self.has_software_nic() {
            true => Err("a send of GPU memory ends only once it has arrived"),
            false => Ok(()),
        }
    }

    /// Whether a running process uses a NIC again after `fault`. Newer UCX reads the routing table
    /// once, and a NIC that is made again has another index. A verbs device that was removed stays
    /// dead for those that have it open.
    pub fn can_take_back(&self, fault: Fault) -> bool {
        !(matches!(self.kind, Kind::Ucx | Kind::Verbs) && matches!(fault, Fault::NicDeleted))
    }

    pub fn plugin(&self) -> PathBuf {
        match self.kind {
            Kind::RustTemplate => weft_testing::example_plugin("acme"),
            Kind::CTemplate => C_TEMPLATE.clone(),
            _ => weft_testing::library(),
        }
    }

    /// Selects it in `command`'s environment.
    pub fn configure(&self, command: &mut Command) {
        let transport = match self.kind {
            Kind::Tcp => "tcp",
            Kind::Libfabric => "libfabric",
            Kind::Ucx => "ucx",
            Kind::Verbs => "verbs",
            Kind::RustTemplate | Kind::CTemplate => return,
        };
        command.env("WEFT_TRANSPORT", transport).envs(self.settings.iter().copied());
        if self.settings.contains(&WITH_KEY) {
            static KEY_FILE: LazyLock<String> =
                LazyLock::new(|| key_file(env!("CARGO_TARGET_TMPDIR"), 'a'));
            command.env("WEFT_KEY_FILE", &*KEY_FILE);
        }
        if let Some(prefix) = env::var_os("TEST_PREFIX") {
            command.env("WEFT_LIBFABRIC_PREFIX", &prefix).env("WEFT_UCX_PREFIX", &prefix);
            if self.settings.contains(&NET) {
                command.env("FI_PROVIDER", "tcp");
            }
        }
    }
}
