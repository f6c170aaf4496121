//! Loading, choosing, and what the user is told when either fails.

use crate::{LIBFABRIC, NET, Settings, UCX, alone, for_each, open};
use std::{mem, ptr};
use weft_core::Qos;
use weft_testing::assert_says;
use weft_testing::traffic::{Traffic, until};

pub fn refusal(extra: &[(&str, &str)]) -> String {
    open(extra).0.err().expect("it should not open").to_string()
}

fn the_hosts_signal_handlers_stay(settings: Settings) {
    extern "C" fn checkpoint(_: libc::c_int) {}
    let handlers = || {
        // SAFETY: all zeros are a valid action, and the call only reads.
        let handler = |signal| unsafe {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        };
        (1..32).map(handler).collect::<Vec<_>>()
    };
    alone(settings, || {
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGTERM, checkpoint as *const () as _) };
        let (before, transport) = (handlers(), open(&[]).0.unwrap());
        Traffic::local(&*transport, &*transport, &[8, 100_000]).deliver(4).unwrap();
        assert_eq!(handlers(), before);
    });
}
for_each!(the_hosts_signal_handlers_stay: rxm = crate::RXM, ucx = crate::UCX);

#[test]
fn auto_loads_neither_on_an_ordinary_host() {
    alone(&[], || {
        let (transport, report) = open(&[]);
        assert!(!["libfabric", "ucx"].contains(&transport.unwrap().name()), "{report}");
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains("libfabric.so") && !maps.contains("libucp.so"));
    });
}

#[test]
fn a_transport_that_cannot_start_says_why_and_never_becomes_another() {
    alone(&[("FI_PROVIDER", "acme"), ("UCX_TLS", "self,posix")], || {
        assert_says(&refusal(&[LIBFABRIC]), &["no provider within FI_PROVIDER=acme"]);
        assert_says(&refusal(&UCX[..1]), &["no network device within UCX_TLS=self,posix"]);
        let elsewhere = [("WEFT_LIBFABRIC_PREFIX", "/absent"), ("WEFT_UCX_PREFIX", "/absent")];
        assert_says(&refusal(&[LIBFABRIC, elsewhere[0]]), &["/absent holds no libfabric.so.1"]);
        assert_says(&refusal(&[UCX[0], elsewhere[1]]), &["/absent holds no libucp.so.0"]);
    });
}

#[test]
fn ends_that_transfer_differently_are_told_so() {
    alone(NET, || {
        let (from, to) =
            (open(&[]).0.unwrap(), open(&[("WEFT_LIBFABRIC_TRANSFER", "rma")]).0.unwrap());
        let (_listener, mut handle) = to.listen(0).unwrap();
        let error = until(|| from.connect(0, &mut handle, Qos::default())).err().unwrap();
        assert_says(&error.to_string(), &["with tagged transfers and the peer uses"]);
    });
}

#[test]
fn ends_that_may_cut_ucx_segments_differently_are_told_so() {
    alone(UCX, || {
        let (from, to) = (open(&[]).0.unwrap(), open(&[("UCX_TCP_RX_SEG_SIZE", "64k")]).0.unwrap());
        let (_listener, mut handle) = to.listen(0).unwrap();
        let error = until(|| from.connect(0, &mut handle, Qos::default())).err().unwrap();
        assert_says(&error.to_string(), &["RX_SEG_SIZE set; give both the same settings"]);
    });
}

fn is_newer_installation() -> bool {
    std::env::var_os("TEST_PREFIX").is_some()
}

/// The provider is the one that installs handlers of its own.
#[test]
fn shm_keeps_the_hosts_signal_handlers_or_is_refused_where_it_can_hang() {
    if is_newer_installation() {
        return the_hosts_signal_handlers_stay(crate::SHM);
    }
    alone(crate::SHM, || assert_says(&refusal(&[]), &["hangs", "install libfabric 2.5 or later"]));
}

#[test]
fn tagged_transfers_are_refused_where_an_abort_would_crash() {
    alone(crate::RXM, || {
        let refusal = refusal(&[("WEFT_LIBFABRIC_TRANSFER", "tagged")]);
        assert_says(&refusal, &["crashes", "unset WEFT_LIBFABRIC_TRANSFER"]);
    });
}
