//! Conversions between the newest layouts and the older ones, so that each side of the interface
//! handles only v12.

use crate::constants::*;
use crate::structs::*;
use core::{array, ffi::c_int, ptr};

/// A device with no name, and the value that each field has where a version lacks it.
impl Default for PropertiesV12 {
    fn default() -> Self {
        Self {
            name: ptr::null_mut(),
            pci_path: ptr::null_mut(),
            guid: 0,
            ptr_support: PTR_HOST,
            reg_is_global: 0,
            force_flush: 0,
            speed: 0,
            port: 0,
            latency: 0.0,
            max_comms: 0,
            max_recvs: 1,
            net_device_type: DEVICE_HOST,
            net_device_version: 0,
            v_props: VDevicePropsV12::default(),
            max_p2p_bytes: c_int::MAX as usize,
            max_coll_bytes: 512 << 20,
            max_multi_request_size: 1,
            rail_id: -1,
            plane_id: -1,
        }
    }
}

impl From<VDevicePropsV9> for VDevicePropsV12 {
    fn from(old: VDevicePropsV9) -> Self {
        Self { ndevs: old.ndevs, devs: array::from_fn(|i| old.devs.get(i).copied().unwrap_or(0)) }
    }
}

/// Keeps the members that fit, since NCCL copies `ndevs` entries unchecked.
impl From<VDevicePropsV12> for VDevicePropsV9 {
    fn from(new: VDevicePropsV12) -> Self {
        Self { ndevs: new.ndevs.min(MAX_FUSED_V9 as c_int), devs: array::from_fn(|i| new.devs[i]) }
    }
}

/// Takes each version, oldest first, with the fields that it adds.
macro_rules! convert {
    ([$($field:ident)*]) => {};
    ([$($inherited:ident)*] $old:ident { $($added:ident)+ } $($newer:tt)*) => {
        convert!(@both $old $($inherited)* $($added)+);
        convert!([$($inherited)* $($added)+] $($newer)*);
    };
    (@both $old:ident $($field:ident)+) => {
        impl From<PropertiesV12> for $old {
            fn from(new: PropertiesV12) -> Self {
                Self { $($field: new.$field.into()),+ }
            }
        }

        impl From<$old> for PropertiesV12 {
            fn from(old: $old) -> Self {
                Self { $($field: old.$field.into(),)+ ..Self::default() }
            }
        }
    };
}

convert! {
    []
    PropertiesV6 { name pci_path guid ptr_support speed port latency max_comms max_recvs }
    PropertiesV7 { net_device_type net_device_version }
    PropertiesV8 { reg_is_global }
    PropertiesV9 { force_flush v_props max_p2p_bytes max_coll_bytes }
    PropertiesV11 { max_multi_request_size }
}
