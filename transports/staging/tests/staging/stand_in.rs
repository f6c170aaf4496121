//! A process whose CUDA driver takes plain pages for GPU memory.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use weft_conformance::traffic::{Plan, Sink, Source};
use weft_core::fabric::Fabric;
use weft_core::transport::{Receiver, Sender, Transport};
use weft_core::{Env, MemoryKind, Report, Result};
use weft_engine::Engine;
use weft_staging::Staged;
use weft_tcp::Tcp;
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::traffic::{Place, connect, until};

pub fn with_gpu(test: impl FnOnce()) {
    isolated_with(
        |command| {
            _ = weft_testing::nic::Host::bare()
                .gpu()
                .configure(command)
                .env("STAND_IN_GPU", "mapped")
        },
        test,
    );
}

/// One of the variables of `tests/nic/cuda_copies.c`.
pub struct Variable(&'static CStr);

pub const HOLDS_CONTEXTS: Variable = Variable(c"stand_in_holds_contexts");
pub const HOLDS_COPIES: Variable = Variable(c"stand_in_holds_copies");
pub const IS_FULL: Variable = Variable(c"stand_in_is_full");
pub const HELD: Variable = Variable(c"stand_in_held");
pub const CONTEXTS: Variable = Variable(c"stand_in_contexts");
pub const PINNED_BYTES: Variable = Variable(c"stand_in_pinned_bytes");
pub const COPIED_BYTES: Variable = Variable(c"stand_in_copied_bytes");

impl Variable {
    fn find(&self) -> &'static AtomicUsize {
        // SAFETY: the stand-in is never unloaded, and the variable is an atomic of this size.
        unsafe {
            let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            libc::dlsym(driver, self.0.as_ptr()).cast::<AtomicUsize>().as_ref().unwrap()
        }
    }

    pub fn get(&self) -> usize {
        self.find().load(SeqCst)
    }

    pub fn set(&self, is_set: bool) {
        self.find().store(is_set.into(), SeqCst);
    }
}

pub fn on_loopback(workers: usize) -> Env {
    Env::default().with("NCCL_SOCKET_IFNAME", "=lo").with("WEFT_TCP_WORKERS", workers)
}

pub fn open<F: Fabric>(env: &Env) -> Box<dyn Transport> {
    Box::new(Engine::<F>::open(env, &mut Report::default()).unwrap())
}

/// A connection whose ends have staged TCP if their memory is the GPU's, and otherwise plain TCP.
pub struct Pair {
    pub sender: Box<dyn Sender>,
    pub receiver: Box<dyn Receiver>,
    pub source: Source,
    pub sink: Sink,
    _transports: [Box<dyn Transport>; 2],
}

impl Pair {
    pub fn new(env: &Env, kinds: [MemoryKind; 2], sizes: &[usize]) -> Self {
        let transports = kinds.map(|kind| match kind {
            MemoryKind::Cuda => open::<Staged<Tcp>>(env),
            MemoryKind::Host => open::<Tcp>(env),
        });
        let (host, plan) = (Host::current(), Plan::cycling(sizes, 0));
        let [from, to] = transports.each_ref().map(|transport| Place(&host, &**transport, 0));
        let (sender, receiver) = connect(from, to).unwrap();
        let source = Source::new(&*sender, plan.clone(), kinds[0]).unwrap();
        let sink = Sink::new(&*receiver, plan, kinds[1]).unwrap();
        Self { sender, receiver, source, sink, _transports: transports }
    }

    /// Has both ends work on the first `messages`, until `is_enough`. A wrong byte is an error.
    pub fn run(&mut self, messages: usize, is_enough: impl Fn(&Self) -> bool) -> Result<()> {
        (self.source.limit, self.sink.limit) = (messages, messages);
        until(|| {
            let advanced =
                self.source.advance(&*self.sender).and(self.sink.advance(&*self.receiver));
            advanced.map_err(|failure| weft_core::error!(System, "{failure}"))?;
            Ok(is_enough(self).then_some(()))
        })
    }

    pub fn deliver(&mut self, messages: usize) -> Result<()> {
        self.run(messages, |pair| pair.source.done.min(pair.sink.done) == messages)
    }
}
