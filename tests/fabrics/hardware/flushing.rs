//! A flush is a read through the NIC. The stand-ins hold writes back until one comes, and their
//! CUDA driver's flush does nothing, as on Grace.

use super::{SIMPLE, pretend, take_log, with_stand_ins};
use crate::{LIBFABRIC, Settings, UCX, for_each, open};
use weft_conformance::traffic::{Plan, Sink, Source};
use weft_core::transport::{Buffer, Receiver, Sender, Transport};
use weft_core::{MemoryKind, Result};
use weft_testing::assert_says;
use weft_testing::hosts::Host;
use weft_testing::traffic::{Place, connect, finish, until};

const TRAITS: &str = "TEST_TRAITS";
const EFA: Settings = &[LIBFABRIC, SIMPLE, (TRAITS, "efa hmem p2p")];
const EFA_TAGGED: Settings = &[LIBFABRIC, SIMPLE, (TRAITS, "efa hmem p2p no-rdma-write")];
const CXI: Settings = &[LIBFABRIC, SIMPLE, (TRAITS, "cxi hmem")];
const UCX_RDMA: Settings = &[UCX[0], UCX[1], SIMPLE, (TRAITS, "cuda rdma peer-memory")];

/// A receive into GPU memory that is done, and has not been flushed.
struct Received {
    sender: Option<Box<dyn Sender>>,
    receiver: Box<dyn Receiver>,
    sink: Sink,
    _transport: Box<dyn Transport>,
}

impl Received {
    fn new(more_traits: &str) -> Self {
        pretend(&format!("{} holds-writes {more_traits}", std::env::var(TRAITS).unwrap()));
        let transport = open(&[]).0.unwrap();
        let place = Place(&Host::current(), &*transport, 0);
        let (sender, receiver) = connect(place, place).unwrap();
        let plan = Plan::cycling(&[100_000], 0);
        let mut source = Source::new(&*sender, plan.clone(), MemoryKind::Cuda).unwrap();
        let mut sink = Sink::new(&*receiver, plan, MemoryKind::Cuda).unwrap();
        (source.limit, sink.limit) = (1, 1);
        (sink.checks_at_completion, sink.reuses_buffers) = (false, false);
        let mut step = || source.advance(&*sender).unwrap() + sink.advance(&*receiver).unwrap();
        until(|| Ok((step() == 2).then_some(()))).unwrap();
        assert!(sink.verify(0).is_err(), "the stand-in held nothing back");
        Self { sender: Some(sender), receiver, sink, _transport: transport }
    }

    fn lose_link(&mut self) {
        self.sender = None;
        // SAFETY: it is empty.
        let next = unsafe { self.receiver.receive(&[Buffer::EMPTY]) };
        // It fails once the close has come, and the link goes with that.
        next.and_then(|request| finish(&*self.receiver, request.unwrap())).unwrap_err();
    }

    fn flush(&self) -> Result<()> {
        // SAFETY: the buffer is registered, and is never freed.
        let flush = unsafe { self.receiver.flush(&[self.sink.arena.buffer(0, 8, 0)]) }?;
        flush.map_or(Ok(()), |flush| finish(&*self.receiver, flush).map(drop))
    }
}

fn a_flush_brings_the_bytes_in(settings: Settings) {
    with_stand_ins(settings, || {
        let received = Received::new("");
        received.flush().unwrap();
        received.sink.verify(0).unwrap();
    });
}
for_each!(a_flush_brings_the_bytes_in:
    efa = super::EFA, efa_tagged = super::EFA_TAGGED, cxi = super::CXI, ucx = super::UCX_RDMA
);

/// The link that brought the data cannot be asked, and the data must not be left unflushed.
fn a_receive_is_flushed_although_its_link_has_gone_since(settings: Settings) {
    with_stand_ins(settings, || {
        let mut received = Received::new("");
        received.lose_link();
        received.flush().unwrap();
        received.sink.verify(0).unwrap();
    });
}
for_each!(a_receive_is_flushed_although_its_link_has_gone_since:
    efa = super::EFA, ucx = super::UCX_RDMA
);

#[test]
fn the_driver_flushes_for_a_nic_that_is_out_of_service_or_else_the_flush_fails() {
    with_stand_ins(EFA, || {
        let received = Received::new("reads-fail");
        received.flush().unwrap();
        assert_says(&take_log(), &["driver flush"]);
        drop(received);

        let error = Received::new("reads-fail no-flush").flush().unwrap_err().to_string();
        assert_says(&error, &["may not have reached the GPU", "fi_read", "GPU 2 cannot flush"]);
    });
}
