//! Which of a host's devices may stand beside, or in for, the one that NCCL chose.

use super::pci::{Bus, Closeness, Function};
use super::topology_file::TopologyFile;
use crate::ids::MAX_FALLBACK_DEVICES;
use crate::wire::transport_name::TransportName;
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;
use weft_core::{Device, DeviceId, Report};

/// A local device that a connection may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Candidate {
    pub device: DeviceId,
    pub transport: TransportName,
    /// It shares the load with the others of its transport. Otherwise it is a spare.
    pub near: bool,
    /// It is of the fallback fabric, and is used only while no other device can be.
    pub is_fallback: bool,
    pub plane: Option<u16>,
}

/// Where the devices are, as seen from the GPUs.
pub struct Topology {
    /// One for each device, and `None` for a virtual one.
    nics: Vec<Option<Nic>>,
    /// The GPU may poll 128-byte lines, which stay whole only on some paths.
    ll128: bool,
}

struct Nic {
    function: Function,
    affinity: Affinity,
    /// Where the nearest GPUs have enough cards of this model for each to have its own: the model,
    /// and which GPU's share this card is in.
    share: Option<(String, usize)>,
    gpu_path: GpuPath,
}

/// The GPUs nearest to a NIC, and how near they are.
#[derive(PartialEq)]
struct Affinity {
    closeness: Closeness,
    gpus: Vec<usize>,
}

/// How a NIC reaches its nearest GPUs. NCCL allows LL128 on the first two.
#[derive(Clone, Copy, PartialEq)]
enum GpuPath {
    /// Through PCI switches alone: NCCL's PIX and PXB.
    Switch,
    /// Through the GPUs' own CPU and NVLink-C2C: NCCL's P2C.
    C2c,
    /// Through any other CPU, or through a tree that a hypervisor hides.
    Other,
}

impl Affinity {
    fn of(nic: &Function, gpus: &[Function]) -> Self {
        let closeness = gpus.iter().map(|gpu| nic.closeness(gpu)).max().unwrap_or_default();
        let gpus = (0..gpus.len()).filter(|&gpu| nic.closeness(&gpus[gpu]) == closeness).collect();
        Self { closeness, gpus }
    }
}

impl Nic {
    fn new(function: Function, bus: &Bus) -> Self {
        let affinity = Affinity::of(&function, &bus.gpus);
        let share = share(&function, &affinity, bus).map(|share| (function.model.clone(), share));
        let is_on_gpus_grace = function.has_nvidia_root
            && function.position.numa_node.is_some()
            && affinity.closeness.numa_node
            && affinity.gpus.iter().all(|&gpu| bus.gpus[gpu].has_nvidia_root);
        let gpu_path = if affinity.closeness.switches > 0 {
            GpuPath::Switch
        } else if is_on_gpus_grace {
            GpuPath::C2c
        } else {
            GpuPath::Other
        };
        Self { function, affinity, share, gpu_path }
    }

    /// Whether NCCL would allow LL128 on `other` for every GPU for which it does on this one.
    fn has_same_gpu_path(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.function, &other.function);
        // NCCL counts only the fastest NICs of a CPU as P2C.
        let are_both_c2c = (self.gpu_path, other.gpu_path) == (GpuPath::C2c, GpuPath::C2c)
            && ours.position.numa_node == theirs.position.numa_node
            && ours.model == theirs.model;
        ours.card == theirs.card || ours.shares_switch_with(theirs) || are_both_c2c
    }
}

/// Deals the cards of one model out to the GPUs that they are nearest to, so that a GPU leaves its
/// neighbours' alone. Every card on the bus counts, so a port that is down or left out moves none
/// of the others.
fn share(nic: &Function, affinity: &Affinity, bus: &Bus) -> Option<usize> {
    let gpus = Some(affinity.gpus.len()).filter(|&gpus| gpus > 1)?;
    let is_alike =
        |other: &&Function| other.model == nic.model && Affinity::of(other, &bus.gpus) == *affinity;
    let cards: BTreeSet<_> = bus.nics.iter().filter(is_alike).map(|other| &other.card).collect();
    let position = cards.iter().position(|&card| *card == nic.card)?;
    position.checked_div(cards.len() / gpus)
}

impl Topology {
    /// Looks at this host's PCI tree, which matters only if a device is in it.
    pub fn discover(
        devices: &[Device],
        topology_file: Option<&Path>,
        ll128: bool,
        report: &mut Report,
    ) -> Self {
        if devices.iter().all(|device| device.pci_path.is_none()) {
            return Self::new(vec![None; devices.len()], Bus::default(), ll128);
        }
        let file = TopologyFile::load(topology_file, report);
        let function = |device: &Device| Function::at(device.pci_path.as_ref()?, &file);
        let bus = if devices.len() > 1 { Bus::scan(&file) } else { Bus::default() };
        Self::new(devices.iter().map(function).collect(), bus, ll128)
    }

    /// Where NCCL should be told that `device` is.
    pub fn pci_path(&self, device: DeviceId) -> Option<&Path> {
        Some(&self.nics[device].as_ref()?.function.path)
    }

    fn new(functions: Vec<Option<Function>>, mut bus: Bus, ll128: bool) -> Self {
        // A device need not be of the network class, as ConnectX-8's DMA function is not.
        bus.nics.extend(functions.iter().flatten().cloned());
        let nic = |function: Option<Function>| Some(Nic::new(function?, &bus));
        Self { nics: functions.into_iter().map(nic).collect(), ll128 }
    }

    /// The `chosen` devices, then the others that are as near, then the spares from the nearest on.
    pub fn candidates(
        &self,
        transport: TransportName,
        devices: &[Device],
        chosen: &[DeviceId],
    ) -> Vec<Candidate> {
        let first = chosen[0];
        // Nothing says yet which memory a connection will carry, so it may be the GPU's.
        let on_gpu = devices[first].reaches_gpu();
        let (near, mut spares): (Vec<_>, Vec<_>) = (0..devices.len())
            .filter(|other| !chosen.contains(other))
            .filter(|&other| !on_gpu || self.may_carry_gpu_memory(devices, first, other))
            .partition(|&other| chosen.iter().any(|&own| self.is_as_near(own, other, on_gpu)));
        spares.sort_by_key(|&spare| {
            Reverse(self.pair(first, spare).map(|(own, it)| own.function.closeness(&it.function)))
        });
        let candidate = |device: DeviceId, near| Candidate {
            device,
            transport,
            near,
            is_fallback: false,
            plane: devices[device].plane_id,
        };
        let near = chosen.iter().chain(&near).map(|&device| candidate(device, true));
        near.chain(spares.into_iter().map(|device| candidate(device, false))).collect()
    }

    /// The devices from `first_fallback` on that may stand in for those that are `near`, the
    /// chosen one first. The order of the others does not matter, so equally near devices get the
    /// same answer, and their connections can share links.
    ///
    /// An interface on a card of its own leads, since it outlives the better fabric's cables and is
    /// what a host without that fabric is likely to reach. One on a near card follows, since it is
    /// likely to be faster.
    pub fn fallbacks(
        &self,
        devices: &[Device],
        first_fallback: DeviceId,
        near: &[DeviceId],
    ) -> Vec<DeviceId> {
        let chosen = &devices[near[0]];
        // NCCL registers and flushes for the chosen device, and may then hand over GPU memory.
        let takes_its_memory = |other: &Device| {
            !chosen.reaches_gpu()
                || (other.reaches_gpu() && other.force_flush <= chosen.force_flush)
        };
        let share_card = |left, right| {
            self.pair(left, right)
                .is_some_and(|(left, right)| left.function.card == right.function.card)
        };
        let has_own_card = |device| (0..first_fallback).all(|other| !share_card(device, other));
        let mut found: Vec<_> =
            (first_fallback..devices.len()).filter(|&it| takes_its_memory(&devices[it])).collect();
        found.sort_by_key(|&it| Reverse((has_own_card(it), devices[it].speed_mbps)));
        let is_on_near_card = |&it: &DeviceId| near.iter().any(|&own| share_card(own, it));
        if let Some(position) = found.iter().position(is_on_near_card).filter(|&at| at > 1) {
            found[1..=position].rotate_right(1);
        }
        found.truncate(MAX_FALLBACK_DEVICES);
        found
    }

    fn pair(&self, left: DeviceId, right: DeviceId) -> Option<(&Nic, &Nic)> {
        self.nics[left].as_ref().zip(self.nics[right].as_ref())
    }

    /// NCCL registers, flushes and picks protocols for `chosen`, and all of that must suit `other`.
    fn may_carry_gpu_memory(&self, devices: &[Device], chosen: DeviceId, other: DeviceId) -> bool {
        let has_same_path =
            self.pair(chosen, other).is_some_and(|(chosen, other)| chosen.has_same_gpu_path(other));
        // Where a GPU has both PCIe and NVLink-C2C, NCCL maps its memory for the switch alone. A
        // device that forces a flush says as much where the CPU's make is hidden.
        let is_mapped_for_switch = self.nics[chosen].as_ref().is_some_and(|nic| {
            nic.gpu_path == GpuPath::Switch
                && (nic.function.has_nvidia_root || devices[chosen].force_flush)
        });
        let (chosen, other) = (&devices[chosen], &devices[other]);
        other.cuda >= chosen.cuda
            && other.dmabuf >= chosen.dmabuf
            && other.force_flush == chosen.force_flush
            && (has_same_path || !(self.ll128 || is_mapped_for_switch))
    }

    fn is_as_near(&self, chosen: DeviceId, other: DeviceId, on_gpu: bool) -> bool {
        match (&self.nics[chosen], &self.nics[other]) {
            (None, None) => !on_gpu,
            (Some(chosen), Some(other)) if chosen.function.card == other.function.card => true,
            (Some(chosen), Some(other)) => {
                let is_direct =
                    chosen.gpu_path != GpuPath::Other && chosen.has_same_gpu_path(other);
                chosen.affinity == other.affinity
                    && chosen.share == other.share
                    && (is_direct || !on_gpu)
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rails::topology_file::Position;

    /// A card of its own on a NUMA node, below `switch` if there is one.
    fn card(index: usize, numa_node: usize, switch: Option<usize>) -> Function {
        let switches = switch.iter().map(usize::to_string).collect();
        Function {
            card: format!("{index:02}"),
            position: Position { numa_node: Some(numa_node as u32), switches },
            host_bridge: index.to_string().into(),
            ..Function::default()
        }
    }

    struct Host {
        gpus: Vec<Function>,
        nics: Vec<Option<Function>>,
        /// The NICs that are on the bus and are no devices.
        unusable: Vec<Function>,
        devices: Vec<Device>,
        ll128: bool,
    }

    impl Host {
        fn of(gpus: Vec<Function>, nics: Vec<Option<Function>>) -> Self {
            let devices = (0..nics.len()).map(|nic| Device::new(format!("nic{nic}"))).collect();
            Self { gpus, nics, unusable: Vec::new(), devices, ll128: true }
        }

        /// Two NUMA nodes of two switches, each with two GPUs and `nics` NICs.
        fn switched(nics: usize) -> Self {
            let on_switch = |index, switch| card(index, switch / 2, Some(switch));
            Self::of(
                (0..8).map(|gpu| on_switch(50 + gpu, gpu / 2)).collect(),
                (0..4 * nics).map(|nic| Some(on_switch(nic, nic / nics))).collect(),
            )
        }

        /// Two NUMA nodes with no switch, each with `gpus` GPUs and `nics` NICs.
        fn flat(gpus: usize, nics: usize) -> Self {
            Self::of(
                (0..2 * gpus).map(|gpu| card(50 + gpu, gpu / gpus, None)).collect(),
                (0..2 * nics).map(|nic| Some(card(nic, nic / nics, None))).collect(),
            )
        }

        fn on_grace(mut self) -> Self {
            let functions = self.gpus.iter_mut().chain(self.nics.iter_mut().flatten());
            functions.for_each(|function| function.has_nvidia_root = true);
            self
        }

        fn with_gpudirect(mut self) -> Self {
            self.devices.iter_mut().for_each(|device| device.cuda = true);
            self
        }

        fn without_ll128(self) -> Self {
            Self { ll128: false, ..self }
        }

        fn without_last_nic(mut self) -> Self {
            self.unusable.extend(self.nics.pop().flatten());
            self.devices.pop();
            self
        }

        /// The rails and the spares.
        fn choice(&self, chosen: &[DeviceId]) -> (Vec<DeviceId>, Vec<DeviceId>) {
            let bus = Bus { gpus: self.gpus.clone(), nics: self.unusable.clone() };
            let all = Topology::new(self.nics.clone(), bus, self.ll128);
            let all = all.candidates(TransportName::default(), &self.devices, chosen);
            let with = |near| all.iter().filter(|c| c.near == near).map(|c| c.device).collect();
            (with(true), with(false))
        }
    }

    #[test]
    fn with_eight_gpus_and_eight_nics_no_gpu_borrows_its_neighbours() {
        for nic in 0..8 {
            let (near, spares) = Host::switched(2).choice(&[nic]);
            assert_eq!((near, spares.len(), spares[0]), (vec![nic], 7, nic ^ 1));
        }
    }

    #[test]
    fn a_gpu_with_two_nics_stripes_over_both() {
        assert_eq!(Host::switched(4).choice(&[7]).0, [7, 6]);
        assert_eq!(Host::switched(4).with_gpudirect().choice(&[7]), (vec![7, 6], vec![4, 5]));
    }

    #[test]
    fn a_fallback_on_a_card_of_its_own_leads_and_one_on_the_near_card_follows() {
        // Devices 8 to 15 are the interfaces of the eight cards, and 16 is for management.
        let Host { gpus, nics, .. } = Host::switched(2);
        let host = Host::of(gpus, [&nics[..], &nics, &[Some(card(30, 0, None))]].concat());
        let topology = Topology::new(host.nics, Bus::default(), true);
        assert_eq!(topology.fallbacks(&host.devices, 8, &[6]), [16, 14, 8, 9]);
        for near in [[6, 7], [7, 6]] {
            assert_eq!(topology.fallbacks(&host.devices, 8, &near), [16, 14, 8, 9]);
        }
    }

    #[test]
    fn a_fallback_must_take_the_memory_that_the_chosen_device_does() {
        let mut host = Host::of(Vec::new(), vec![None; 4]).with_gpudirect();
        host.devices[1].cuda = false;
        host.devices[2].force_flush = true;
        let topology = Topology::new(host.nics, Bus::default(), true);
        assert_eq!(topology.fallbacks(&host.devices, 1, &[0]), [3]);
        host.devices[0].cuda = false;
        assert_eq!(topology.fallbacks(&host.devices, 1, &[0]), [1, 2, 3]);
    }

    #[test]
    fn fused_devices_all_carry_load() {
        assert_eq!(Host::switched(2).choice(&[2, 3]).0, [2, 3]);
    }

    #[test]
    fn gpu_memory_leaves_its_switch_only_without_ll128() {
        assert_eq!(Host::switched(2).with_gpudirect().choice(&[4]).1, [5]);
        let host = Host::switched(2).with_gpudirect().without_ll128();
        assert_eq!(host.choice(&[4]).1, [5, 6, 7, 0, 1, 2, 3]);
    }

    #[test]
    fn a_spare_must_register_and_flush_as_the_chosen_device_does() {
        let mut host = Host::switched(2).with_gpudirect().without_ll128();
        host.devices[5].cuda = false;
        host.devices[6].force_flush = true;
        assert_eq!(host.choice(&[4]).1, [7, 0, 1, 2, 3]);
    }

    #[test]
    fn only_host_memory_is_striped_over_an_unknown_tree_and_within_its_numa_node() {
        assert_eq!(Host::flat(1, 2).choice(&[2]), (vec![2, 3], vec![0, 1]));
        let host = Host::flat(1, 2).with_gpudirect();
        assert_eq!(host.choice(&[2]), (vec![2], vec![]));
        assert_eq!(host.without_ll128().choice(&[2]), (vec![2], vec![3, 0, 1]));
    }

    #[test]
    fn on_grace_gpu_memory_stays_on_its_socket() {
        assert_eq!(Host::flat(1, 2).on_grace().with_gpudirect().choice(&[2]), (vec![2, 3], vec![]));
        assert_eq!(Host::flat(2, 2).on_grace().with_gpudirect().choice(&[2]), (vec![2], vec![3]));
    }

    #[test]
    fn memory_that_is_mapped_for_a_switch_never_leaves_it() {
        let host = || Host::switched(2).with_gpudirect().without_ll128();
        assert_eq!(host().on_grace().choice(&[4]).1, [5]);
        let mut in_a_vm = host();
        in_a_vm.devices.iter_mut().for_each(|device| device.force_flush = true);
        assert_eq!(in_a_vm.choice(&[4]).1, [5]);
    }

    #[test]
    fn an_unusable_nic_brings_no_other_nearer() {
        assert_eq!(Host::flat(4, 4).without_last_nic().choice(&[4]).0, [4]);
    }

    #[test]
    fn gpus_share_nics_that_are_too_few_to_deal_out() {
        assert_eq!(Host::flat(4, 2).choice(&[0]).0, [0, 1]);
    }

    #[test]
    fn the_ports_of_one_card_are_all_rails() {
        let host = Host::of(Host::flat(2, 1).gpus, vec![Some(card(0, 0, None)); 4]);
        assert_eq!(host.choice(&[1]).0, [1, 0, 2, 3]);
        assert_eq!(host.with_gpudirect().choice(&[1]).0, [1, 0, 2, 3]);
    }

    #[test]
    fn virtual_devices_are_equally_near_for_host_memory() {
        let Host { gpus, mut nics, .. } = Host::switched(1);
        nics.extend([None, None]);
        let host = Host::of(gpus, nics);
        assert_eq!(host.choice(&[5]), (vec![5, 4], vec![0, 1, 2, 3]));
        assert_eq!(host.with_gpudirect().choice(&[5]), (vec![5], vec![]));
    }
}
