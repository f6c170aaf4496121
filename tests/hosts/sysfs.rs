//! Writes a description out as the kernel would show it.

use crate::description::{Function, Kind};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

/// Fills `sys`, whose links work once it is mounted on `/sys`.
pub fn write(sys: &Path, functions: &[Function]) {
    for function in functions {
        let folder = sys.join("devices").join(&function.path);
        let target = format!("/sys/devices/{}", function.path);
        put(&folder.join("class"), function.class());
        put(&folder.join("vendor"), function.vendor);
        put(&folder.join("device"), function.device);
        put(&folder.join("numa_node"), &function.numa_node.to_string());
        link(&sys.join("bus/pci/devices").join(&function.bus_id), &target);
        if let Some(physical) = function.get("physfn") {
            link(&folder.join("physfn"), &format!("../{}:{physical}", function.domain()));
        }
        if let Some(vendor) = function.get("root") {
            let root_port = function.path.splitn(3, '/').take(2).collect::<Vec<_>>().join("/");
            put(&sys.join("devices").join(root_port).join("vendor"), &format!("0x{vendor}"));
        }

        let Some(name) = function.get("name") else { continue };
        let (class, driver) = match function.kind {
            Kind::Verbs => ("infiniband", "mlx5_core"),
            Kind::Efa => ("infiniband", "efa"),
            Kind::Slingshot => ("cxi", "cxi_core"),
            Kind::Gpu | Kind::DataDirect => panic!("{name} is no NIC"),
        };
        let device = folder.join(class).join(name);
        link(&folder.join("driver"), &format!("/sys/bus/pci/drivers/{driver}"));
        link(&device.join("device"), &target);
        link(&sys.join("class").join(class).join(name), &format!("{target}/{class}/{name}"));
        if function.kind == Kind::Verbs {
            write_verbs_device(&device, function);
        }
        if let Some(bus_id) = function.get("dma") {
            // The kernel has no such file. The stand-in libmlx5 answers from it.
            let dma = functions.iter().find(|it| it.bus_id == bus_id).unwrap();
            put(&device.join("data_direct"), &format!("/devices/{}", dma.path));
        }
    }
}

fn write_verbs_device(device: &Path, function: &Function) {
    let guid = u16::from_str_radix(function.require("guid"), 16).unwrap();
    put(&device.join("sys_image_guid"), &format!("0000:0000:0000:{guid:04x}"));
    let port = device.join("ports/1");
    put(&port.join("state"), "4: ACTIVE");
    put(&port.join("rate"), &format!("{} Gb/sec", function.require("gbit")));
    if let Some(ip) = function.get("ip") {
        put(&port.join("link_layer"), "Ethernet");
        put(&port.join("gids/0"), &format!("::ffff:{ip}"));
        put(&port.join("gid_attrs/types/0"), "RoCE v2");
    } else {
        put(&port.join("link_layer"), "InfiniBand");
        put(&port.join("gids/0"), &format!("fe80::{guid:x}"));
        put(&port.join("lid"), &format!("{guid:#x}"));
    }
}

/// Takes the link of a verbs device down.
pub fn unplug(sys: &Path, function: &Function) {
    let device = sys.join("devices").join(&function.path).join("infiniband");
    put(&device.join(function.require("name")).join("ports/1/state"), "1: DOWN");
}

pub fn put(file: &Path, text: &str) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, format!("{text}\n")).unwrap();
}

fn link(link: &Path, target: &str) {
    fs::create_dir_all(link.parent().unwrap()).unwrap();
    symlink(target, link).unwrap();
}
