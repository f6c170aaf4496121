//! Compares the checked-in bindings with the system's headers.

#[path = "../../src/sys.rs"]
mod sys;

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};
use sys::*;

/// The size of each `whole` structure, and the offset of each field that the transport uses.
macro_rules! layouts {
    ($($whole:literal $type:ident { $($($field:ident).+),* })+) => {{
        let mut facts = Vec::new();
        $(
            if $whole {
                facts.push((format!("sizeof(struct {})", stringify!($type)), size_of::<$type>()));
            }
            $(
                let field = stringify!($($field).+).replace("__bindgen_anon_1.", "");
                let offset = offset_of!($type, $($field).+);
                facts.push((format!("offsetof(struct {}, {field})", stringify!($type)), offset));
            )*
        )+
        facts
    }};
}

#[test]
fn the_bindings_match_the_system_headers() {
    let mut facts = layouts! {
        false ibv_device { name, ibdev_path }
        false ibv_context { device, ops.poll_cq, ops.post_send, ops.post_recv, async_fd }
        false ibv_qp { qp_num }
        false ibv_port_attr { state, active_mtu, lid, link_layer, flags }
        true ibv_device_attr { sys_image_guid, phys_port_cnt }
        true ibv_async_event { element.port_num, event_type }
        true ibv_mr { lkey, rkey }
        true ibv_sge { addr, length, lkey }
        true ibv_wc { wr_id, status, opcode, vendor_err, byte_len, __bindgen_anon_1.imm_data }
        true ibv_recv_wr { wr_id, next, sg_list, num_sge }
        true ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, __bindgen_anon_1.imm_data,
            wr.rdma.remote_addr, wr.rdma.rkey
        }
        true ibv_qp_init_attr {
            send_cq, recv_cq, qp_type, cap.max_send_wr, cap.max_recv_wr, cap.max_send_sge,
            cap.max_recv_sge, cap.max_inline_data
        }
        true ibv_ah_attr {
            grh.dgid, grh.flow_label, grh.sgid_index, grh.hop_limit, grh.traffic_class, dlid, sl,
            is_global, port_num
        }
        true ibv_qp_attr {
            qp_state, path_mtu, rq_psn, sq_psn, dest_qp_num, qp_access_flags, ah_attr, pkey_index,
            max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry
        }
    };
    for constant in
        include_str!("../../src/sys.rs").lines().filter_map(|l| l.strip_prefix("pub const "))
    {
        let (name, value) =
            (constant.split(':').next().unwrap(), constant.rsplit(' ').next().unwrap());
        facts.extend(value.trim_end_matches(';').parse().ok().map(|value| (name.into(), value)));
    }
    assert!(facts.len() > 200);

    let mut gcc = Command::new("gcc");
    let mut gcc = gcc.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut source = gcc.stdin.take().unwrap();
    writeln!(source, "#include <infiniband/verbs.h>").unwrap();
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    drop(source);
    assert!(gcc.wait().unwrap().success());
}
