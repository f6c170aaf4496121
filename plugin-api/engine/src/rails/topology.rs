//! Which of a host's devices may stand beside, or in for, the one that NCCL chose.

use std::fs;
use std::path::{Path, PathBuf};
use weft_core::{Device, DeviceId};

/// A local device that a connection may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Candidate {
    pub device: DeviceId,
    /// It shares the load. Otherwise it is a spare.
    pub near: bool,
}

/// Where the GPUs are, and what they need.
pub struct Topology {
    gpus: Vec<PathBuf>,
    /// The GPU may poll 128-byte lines, which stay whole only within a PCI switch.
    ll128: bool,
}

/// The number of PCI bridges and host bridges that two functions share. Beyond the host bridge,
/// the first is the root port and the second the upstream port of a switch.
fn shared_depth(left: &Path, right: &Path) -> usize {
    let shared = left.components().zip(right.components()).take_while(|(l, r)| l == r);
    shared.filter(|(part, _)| part.as_os_str().as_encoded_bytes().contains(&b':')).count()
}

impl Topology {
    /// Looks for this host's GPUs, which matter only if some device is `on_pci`.
    pub fn new(on_pci: bool, ll128: bool) -> Self {
        let is_gpu = |function: &PathBuf| {
            let read = |file| fs::read_to_string(function.join(file)).unwrap_or_default();
            read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
        };
        let bus = on_pci.then(|| fs::read_dir("/sys/bus/pci/devices").ok()).flatten();
        let functions = bus.into_iter().flatten().flatten();
        let gpus = functions.filter_map(|entry| entry.path().canonicalize().ok()).filter(is_gpu);
        Self { gpus: gpus.collect(), ll128 }
    }

    /// The `chosen` devices, then the others that are as near, then the spares.
    pub fn candidates(&self, devices: &[Device], chosen: &[DeviceId]) -> Vec<Candidate> {
        let mut near = chosen.to_vec();
        for peer in chosen.iter().flat_map(|&device| self.equals(devices, device)) {
            if !near.contains(&peer) && self.can_stand_in(&devices[peer], &devices[chosen[0]], true)
            {
                near.push(peer);
            }
        }
        let first = &devices[chosen[0]];
        let mut spares: Vec<_> = (0..devices.len())
            .filter(|spare| {
                !near.contains(spare) && self.can_stand_in(&devices[*spare], first, false)
            })
            .collect();
        spares.sort_by_key(|&spare| std::cmp::Reverse(closeness(&devices[spare], first)));
        let near = near.into_iter().map(|device| Candidate { device, near: true });
        near.chain(spares.into_iter().map(|device| Candidate { device, near: false })).collect()
    }

    fn can_stand_in(&self, other: &Device, chosen: &Device, near: bool) -> bool {
        let same_memory = other.cuda >= chosen.cuda && other.dmabuf >= chosen.dmabuf;
        let lines_stay_whole = near || !self.ll128 || closeness(other, chosen) >= 3;
        !chosen.reaches_gpu() || (same_memory && lines_stay_whole)
    }

    /// The GPUs nearest to `device`, and how near they are. `None` for a virtual device.
    fn seat(&self, device: &Device) -> Option<(usize, Vec<&PathBuf>)> {
        let path = device.pci_path.as_ref()?;
        let depth = self.gpus.iter().map(|gpu| shared_depth(gpu, path)).max().unwrap_or(0);
        Some((depth, self.gpus.iter().filter(|gpu| shared_depth(gpu, path) == depth).collect()))
    }

    /// The devices that serve the same GPU as `device`, itself included.
    fn equals(&self, devices: &[Device], device: DeviceId) -> Vec<DeviceId> {
        let seat = self.seat(&devices[device]);
        let mut group: Vec<_> =
            (0..devices.len()).filter(|&d| self.seat(&devices[d]) == seat).collect();
        let gpus = seat.map_or(0, |(_, gpus)| gpus.len());
        if gpus == 0 || group.len() < gpus {
            return group;
        }
        // There are enough for each GPU to have its own, so it leaves its neighbours' alone.
        group.sort_by_key(|&member| (&devices[member].pci_path, member));
        let owner = |position: usize| position * gpus / group.len();
        let own = group.iter().position(|&member| member == device).map(owner);
        (0..group.len()).filter(|&p| Some(owner(p)) == own).map(|p| group[p]).collect()
    }
}

fn closeness(left: &Device, right: &Device) -> usize {
    left.pci_path.as_ref().zip(right.pci_path.as_ref()).map_or(0, |(l, r)| shared_depth(l, r))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A function on port `port` of PCI switch `switch`. Two switches share each host bridge.
    fn on_switch(switch: usize, port: usize) -> PathBuf {
        let bridge = switch / 2;
        format!("/sys/devices/pci0000:{bridge}0/0000:{bridge}0:0{switch}.0/0000:{switch}1:00.0")
            .parse::<PathBuf>()
            .unwrap()
            .join(format!("0000:{switch}2:0{port}.0/0000:{switch}{}:00.0", port + 3))
    }

    /// Four switches, each with two GPUs and `nics` NICs.
    fn host(nics: usize, cuda: bool, ll128: bool) -> (Topology, Vec<Device>) {
        let gpus = (0..8).map(|gpu| on_switch(gpu / 2, gpu % 2)).collect();
        let nic = |index: usize| {
            let mut device = Device::new(format!("nic{index}"));
            (device.pci_path, device.cuda) =
                (Some(on_switch(index / nics, 2 + index % nics)), cuda);
            device
        };
        (Topology { gpus, ll128 }, (0..4 * nics).map(nic).collect())
    }

    fn split(host: &(Topology, Vec<Device>), chosen: &[DeviceId]) -> (Vec<usize>, Vec<usize>) {
        let candidates = host.0.candidates(&host.1, chosen);
        let with = |near| candidates.iter().filter(|c| c.near == near).map(|c| c.device).collect();
        (with(true), with(false))
    }

    #[test]
    fn with_eight_gpus_and_eight_nics_no_gpu_borrows_its_neighbours() {
        let host = host(2, false, true);
        for nic in 0..8 {
            let (near, spares) = split(&host, &[nic]);
            assert_eq!((near, spares.len(), spares[0]), (vec![nic], 7, nic ^ 1));
        }
    }

    #[test]
    fn a_gpu_with_two_nics_stripes_over_both() {
        assert_eq!(split(&host(4, false, true), &[7]).0, [7, 6]);
    }

    #[test]
    fn fused_devices_all_carry_load() {
        assert_eq!(split(&host(2, false, true), &[2, 3]).0, [2, 3]);
    }

    #[test]
    fn gpu_memory_leaves_its_switch_only_without_ll128() {
        assert_eq!(split(&host(2, true, true), &[4]).1, [5]);
        assert_eq!(split(&host(2, true, false), &[4]).1.len(), 7);
        let mut mixed = host(2, true, false);
        mixed.1[5].cuda = false;
        assert!(!split(&mixed, &[4]).1.contains(&5));
    }

    #[test]
    fn virtual_interfaces_are_equally_near() {
        let (topology, mut devices) = host(1, false, true);
        devices.extend(["veth0", "veth1"].map(Device::new));
        assert_eq!(split(&(topology, devices), &[5]), (vec![5, 4], vec![0, 1, 2, 3]));
    }
}
