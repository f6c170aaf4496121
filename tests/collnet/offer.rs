//! When CollNet is offered, and with which devices.

use crate::rig::{Plugin, check, enabled};
use std::ffi::CStr;
use weft_abi::{self as abi, CollNetV11, PropertiesV11, PropertiesV12, VDevicePropsV12};
use weft_testing::hosts::{Host, isolated_with};
use weft_testing::nic;

fn count(devices: abi::Devices) -> i32 {
    let mut count = -1;
    // SAFETY: the place is valid.
    check(unsafe { devices.unwrap()(&mut count) }).unwrap();
    count
}

fn properties(get: abi::GetPropertiesV12, device: i32) -> PropertiesV12 {
    let mut properties = PropertiesV12::default();
    // SAFETY: the place is valid.
    check(unsafe { get.unwrap()(device, &mut properties) }).unwrap();
    properties
}

fn is_offered(plugin: &Plugin) -> bool {
    let is_offered = plugin.init().is_some();
    assert_eq!(count(plugin.table.devices) > 0, is_offered);
    is_offered
}

#[test]
fn it_is_offered_only_when_enabled_and_steered() {
    const ON: (&str, &str) = ("NCCL_COLLNET_ENABLE", "1");
    const UNTUNED: (&str, &str) = ("WEFT_TUNER", "off");
    isolated_with(
        |test| _ = test.env("NCCL_SOCKET_IFNAME", "lo"),
        || {
            for (settings, expected) in [
                (&[][..], false),
                (&[("NCCL_COLLNET_ENABLE", "0")], false),
                (&[("NCCL_COLLNET_ENABLE", "2")], false),
                (&[("NCCL_ALGO", "CollnetChain")], false),
                (&[ON], true),
                (&[("NCCL_COLLNET_ENABLE", "0x1")], true),
                (&[ON, UNTUNED], false),
                (&[ON, ("NCCL_TUNER_PLUGIN", "theirs")], false),
                (&[ON, UNTUNED, ("NCCL_ALGO", "^CollnetChain")], false),
                (&[ON, UNTUNED, ("NCCL_ALGO", "CollnetChain")], true),
            ] {
                // SAFETY: the test is alone in its process, and no instance has a thread.
                settings.iter().for_each(|(name, value)| unsafe { std::env::set_var(name, value) });
                assert_eq!(is_offered(&Plugin::load(&Host::current())), expected, "{settings:?}");
                // SAFETY: there is still no other thread.
                settings.iter().for_each(|(name, _)| unsafe { std::env::remove_var(name) });
            }
        },
    );
}

/// NCCL would take the device for one with no GPUDirect, for the net table too.
#[test]
fn it_is_not_offered_beside_gpudirect_even_by_name() {
    let with_gpudirect = |test: &mut _| {
        let test = nic::Host::with_one_card().gpu().configure(test).env("NCCL_SOCKET_IFNAME", "lo");
        test.env("NCCL_COLLNET_ENABLE", "1").env("NCCL_ALGO", "CollnetChain");
        test.env("STAND_IN_GPU", "dmabuf");
    };
    isolated_with(with_gpudirect, || {
        let plugin = Plugin::load(&Host::current());
        assert_ne!(properties(plugin.net.get_properties, 0).ptr_support, abi::PTR_HOST);
        assert!(!is_offered(&plugin));
    });
}

/// NCCL keeps one node for each name, with the first properties and the last index that it is given.
#[test]
fn its_devices_are_those_of_the_net_table_fused_ones_included() {
    enabled(&[("NCCL_SOCKET_IFNAME", "rail")], || {
        let hosts = Host::pair(2);
        let plugin = Plugin::load(&hosts[0]);
        assert!(is_offered(&plugin));
        // Virtual interfaces are not fused with each other, so this group has one member.
        let fused = [plugin.table.make_v_device, plugin.net.make_v_device].map(|fuse| {
            let (mut index, mut group) = (-1, VDevicePropsV12 { ndevs: 1, devs: [1; _] });
            // SAFETY: both places are valid.
            check(unsafe { fuse.unwrap()(&mut index, &mut group) }).unwrap();
            index
        });
        assert_eq!(
            (fused, [plugin.table.devices, plugin.net.devices].map(count)),
            ([2; 2], [3; 2])
        );
        // SAFETY: that is the table's type.
        let older = unsafe { plugin.table::<CollNetV11>(c"ncclCollNetPlugin_v11") };
        for device in 0..3 {
            let [ours, nets] = [plugin.table.get_properties, plugin.net.get_properties]
                .map(|get| properties(get, device));
            assert_eq!(format!("{ours:?}"), format!("{nets:?}"));
            assert!(ours.ptr_support == abi::PTR_HOST && ours.max_coll_bytes > 0);
            let mut in_v11 = PropertiesV11::from(PropertiesV12::default());
            // SAFETY: the place is valid.
            check(unsafe { older.get_properties.unwrap()(device, &mut in_v11) }).unwrap();
            assert_eq!(format!("{in_v11:?}"), format!("{:?}", PropertiesV11::from(nets)));
        }
        // SAFETY: a table's name is a constant string.
        let names = [older.name, plugin.table.name].map(|it| unsafe { CStr::from_ptr(it) });
        assert_eq!(names, [c"weft"; 2]);
    });
}
