//! The library's interface, which also checks that the shared endpoint keeps its side of the
//! contract.

use crate::library::{EndpointId, EndpointState, Event, Library, Packet};
use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use weft_core::fabric::Target;
use weft_core::settings::Declaration;
use weft_core::{Device, DeviceId, Env, Memory, Report, Result, error};
use weft_mux::{Buffer, Completion, Endpoint, PeerHandle, Plan, Provider, Region, Start, Work};
use weft_oob::Network;
use weft_sim::Sim;

pub fn peer_of(work: Work) -> Option<EndpointId> {
    match work {
        Work::Message(peer)
        | Work::Send { peer, .. }
        | Work::Write(peer, _)
        | Work::SignalledWrite(peer, ..) => Some(peer.0),
        Work::Receive(_) | Work::Flush => None,
    }
}

pub struct SimEndpoint {
    library: Library,
    endpoint: Option<EndpointId>,
    peers: BTreeSet<EndpointId>,
}

impl Provider for Library {
    const NAME: &'static str = "simulated";
    const SETTINGS: &'static [Declaration] = &[];

    type Endpoint = SimEndpoint;
    type OobFabric = Sim;

    fn open_oob(_: &Env, _: &mut Report) -> Result<Network<Sim>> {
        Err(error!(Usage, "the test makes the network"))
    }

    fn discover(_: &Env, _: &[Device], _: &mut Report) -> Result<(Self, Plan)> {
        Err(error!(Usage, "the test makes the plan"))
    }

    fn open_endpoint(&self, _: DeviceId) -> Result<SimEndpoint> {
        let mut endpoint =
            SimEndpoint { library: self.clone(), endpoint: None, peers: BTreeSet::new() };
        endpoint.address().map(|_| endpoint)
    }
}

// SAFETY: a buffer is touched only while its work is pending at an open endpoint, and a write lands
// only at the endpoint that it was sent to.
unsafe impl Endpoint for SimEndpoint {
    fn address(&mut self) -> Result<Vec<u8>> {
        let open = || {
            let state = &mut *self.library.lock();
            state.last_id += 1;
            state.endpoints.insert(state.last_id, EndpointState::default());
            state.last_id
        };
        Ok(self.endpoint.get_or_insert_with(open).to_le_bytes().into())
    }

    fn connect(&mut self, address: &[u8]) -> Result<PeerHandle> {
        let peer = EndpointId::from_le_bytes(address.try_into().unwrap());
        assert!(self.peers.insert(peer), "a peer was connected twice");
        Ok(PeerHandle(peer))
    }

    unsafe fn register(&mut self, memory: Memory<'_>) -> Result<Region> {
        let (state, start) = (&mut *self.library.lock(), memory.address.expose_provenance());
        state.last_id += 1;
        state.regions.insert(state.last_id as usize, start..start + memory.len);
        Ok(Region(state.last_id as usize))
    }

    fn deregister(&mut self, region: Region) {
        let state = &mut *self.library.lock();
        let mut pending = state.endpoints.values().flat_map(|endpoint| endpoint.pending.values());
        assert!(pending.all(|(_, buffer)| buffer.region != region), "a busy region was ended");
        assert!(!state.may_write(region), "a write could have landed up to the region's end");
        state.regions.remove(&region.0).expect("a region is ended once");
    }

    fn target(&self, buffer: Buffer) -> Target {
        Target { address: buffer.address.addr() as u64, key: buffer.region.0 as u64 }
    }

    fn receive_depth(&self) -> usize {
        64
    }

    unsafe fn start(&mut self, token: usize, work: Work, buffer: Buffer) -> Result<Start> {
        let here = self.endpoint.ok_or_else(|| error!(System, "the endpoint is closed"))?;
        let state = &mut *self.library.lock();
        let (region, start) = (&state.regions[&buffer.region.0], buffer.address.addr());
        assert!(region.start <= start && start + buffer.len <= region.end);
        if state.rng.one_in(10) {
            return Ok(Start::Busy);
        }
        let endpoint = state.endpoints.get_mut(&here).unwrap();
        assert!(endpoint.pending.insert(token, (work, buffer)).is_none(), "a token is in use");
        if let Some(peer) = peer_of(work) {
            assert!(self.peers.contains(&peer), "work was started for a peer that is lost");
            state.connections.entry((here, peer)).or_default().packets.push(Packet::Unread(token));
        } else if let Work::Flush = work {
            if !std::mem::take(&mut state.loses_next_read) {
                endpoint.reads.push(token);
            }
        } else {
            endpoint.unmatched.push(token);
            endpoint.match_receives();
        }
        Ok(Start::Pending)
    }

    fn cancel(&mut self, token: usize) {
        let state = &mut *self.library.lock();
        if let Some(endpoint) = self.endpoint.and_then(|here| state.endpoints.get_mut(&here)) {
            endpoint.cancelling.push(token);
            if !state.defers_cancels {
                endpoint.apply_cancels();
            }
        }
    }

    fn progress(&mut self, sink: &mut impl FnMut(Completion<'_>)) -> Result<()> {
        let Some(here) = self.endpoint else { return Ok(()) };
        let events = {
            let state = &mut *self.library.lock();
            let endpoint = state.endpoints.get_mut(&here).unwrap();
            if !state.defers_cancels {
                endpoint.apply_cancels();
            }
            // A read needs no network, and so no step of the medium.
            if let Some(token) = endpoint.reads.pop_if(|_| state.rng.one_in(8)) {
                state.unflushed.remove(&endpoint.pending[&token].1.region.0);
                endpoint.finish(token, 0, 0);
            }
            std::mem::take(&mut endpoint.events)
        };
        let reset = || error!(Remote, "the flow was reset");
        for event in events {
            match event {
                Event::Message(bytes) => sink(Completion::Message(&bytes)),
                Event::Done { token, len, stamp } => sink(Completion::Done { token, len, stamp }),
                Event::Signal { signal, len } => sink(Completion::Signal { signal, len }),
                Event::Cancelled(token) => sink(Completion::Cancelled(token)),
                Event::Failed(token) => sink(Completion::Failed(token, reset())),
                Event::Lost(peer) if self.peers.remove(&peer) => {
                    sink(Completion::Lost(PeerHandle(peer), reset()))
                }
                Event::Lost(_) => {}
            }
        }
        Ok(())
    }

    fn reset(&mut self) {
        self.endpoint.take().and_then(|here| self.library.lock().endpoints.remove(&here));
        self.peers.clear();
    }

    fn now(&self) -> Duration {
        Duration::from_micros(self.library.clock.load(Relaxed))
    }
}

impl Drop for SimEndpoint {
    fn drop(&mut self) {
        self.reset();
    }
}
