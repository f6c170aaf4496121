//! The settings that apply to every fabric.

use crate::ids::MAX_RAILS;
use std::path::PathBuf;
use std::time::Duration;
use weft_core::settings;
use weft_core::settings::Count;

settings! {
    pub struct Settings {
        /// How long every path to a peer may stay dead before requests fail, and how long a rank
        /// that is leaving waits to deliver its completed sends. Under NCCL, a peer that is alive
        /// and merely late never times out. Weft's own collectives wait this long for a late rank.
        timeout: Duration = ("WEFT_TIMEOUT", "60s"),
        /// The most NICs that one connection uses, spares included. 1 keeps each connection on the
        /// NIC that NCCL chose. Any more allow the fallback from RDMA to TCP, which is not counted.
        rails: Count<1, MAX_RAILS> = ("WEFT_RAILS", "8"),
        /// Abort the process when a connection fails with requests pending, for jobs that would
        /// ignore NCCL's error and hang.
        abort_on_failure: bool = ("WEFT_ABORT_ON_FAILURE", "off"),
        /// The PCI tree of a virtual machine, in NCCL's XML, by which rails are chosen. Unset, it is
        /// `/var/run/nvidia-topologyd/virtualTopology.xml` if that exists.
        topology_file: Option<PathBuf> = ("NCCL_TOPO_FILE", ""),
    }
}
