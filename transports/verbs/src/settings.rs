use crate::address_filter::{Family, Range};
use crate::hca_list::HcaList;
use std::time::Duration;
use weft_core::settings::{Count, Value};
use weft_core::{Env, Result, settings};

/// The most data queue pairs in one link.
pub const MAX_LANES: usize = 32;

/// One of NCCL's numbers, of which a negative one means "choose for me".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Number<const MAX: usize>(pub Option<usize>);

impl<const MAX: usize> Value for Number<MAX> {
    fn parse(text: &str) -> Option<Self> {
        let negative = text.parse::<i64>().is_ok_and(i64::is_negative);
        let count = Option::<Count<0, MAX>>::parse(if negative { "auto" } else { text })?;
        Some(Self(count.map(|count| count.0)))
    }

    fn expected() -> String {
        Option::<Count<0, MAX>>::expected()
    }
}

impl Number<255> {
    pub fn byte(self) -> Option<u8> {
        self.0.map(|number| number as u8)
    }
}

/// Whether the user has turned RDMA off with `NCCL_IB_DISABLE`.
pub fn is_disabled(env: &Env) -> Result<bool> {
    Ok(env.read::<Switch>("NCCL_IB_DISABLE", "0")?.0 == Some(true))
}

/// One of NCCL's switches, which also take 2 and negative numbers for "choose for me".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Switch(pub Option<bool>);

impl Value for Switch {
    fn parse(text: &str) -> Option<Self> {
        let automatic = text.parse::<i64>().is_ok_and(|number| !(0..=1).contains(&number));
        Option::parse(if automatic { "auto" } else { text }).map(Self)
    }

    fn expected() -> String {
        Option::<bool>::expected()
    }
}

settings! {
    pub struct Settings {
        /// Turns the verbs transport off.
        disable: Switch = ("NCCL_IB_DISABLE", "0"),
        /// The RDMA ports to use, each as `name[:port[:rail[:plane]]]`. Unset, Weft takes every
        /// active one.
        hca_list: Option<HcaList> = ("NCCL_IB_HCA", ""),
        /// Numbers the cards by PCI address, as NCCL does. Off, they keep the order of libibverbs.
        pci_order: Switch = ("NCCL_IB_DEVICE_PCI_ORDER", "1"),
        /// The GID of every RoCE port. `auto` chooses for each port, and prefers a routable IPv4
        /// address over RoCE v2.
        gid_index: Number<255> = ("NCCL_IB_GID_INDEX", "auto"),
        /// The GID of every InfiniBand port that has a floating LID in that slot, for routers.
        /// Other ports use GID 0.
        routable_gid_index: Number<255> = ("NCCL_IB_ROUTABLE_FLID_GID_INDEX", "1"),
        /// The family of the GID to prefer.
        family: Option<Family> = ("NCCL_IB_ADDR_FAMILY", "auto"),
        /// The subnet of the GID to prefer.
        range: Option<Range> = ("NCCL_IB_ADDR_RANGE", "auto"),
        /// The RoCE version of the GID to prefer.
        roce_version: Number<2> = ("NCCL_IB_ROCE_VERSION_NUM", "auto"),
        /// The NIC waits 4.096 us times 2 to this power before it sends a packet again. Above 20 it
        /// also raises the defaults of `WEFT_VERBS_PATIENCE` and `WEFT_TIMEOUT`.
        timeout: Number<255> = ("NCCL_IB_TIMEOUT", "20"),
        /// How often the NIC sends a packet again. More than 7 counts as 7.
        retries: Number<255> = ("NCCL_IB_RETRY_CNT", "7"),
        /// The index of the InfiniBand partition key.
        pkey_index: Number<65535> = ("NCCL_IB_PKEY", "0"),
        /// The InfiniBand partition key itself, such as `0x8600`, which is looked up in each port's
        /// table. It overrides `NCCL_IB_PKEY`.
        pkey_value: Number<65535> = ("NCCL_IB_PKEY_VALUE", "auto"),
        /// The service level. `auto` is the communicator's traffic class, or else 0.
        service_level: Number<255> = ("NCCL_IB_SL", "auto"),
        /// The RoCE traffic class. `auto` is the communicator's, or else 0.
        traffic_class: Number<255> = ("NCCL_IB_TC", "auto"),
        /// The RoCE traffic class of credits, heartbeats and small messages. `auto` is that of
        /// data.
        control_class: Number<255> = ("NCCL_IB_FIFO_TC", "auto"),
        /// The queue pairs that take turns with a connection's data on each port. More than 32
        /// count as 32.
        lanes: Count<1, 128> = ("NCCL_IB_QPS_PER_CONNECTION", "1"),
        /// Spreads each large message over those queue pairs, in pieces of at least 64 KiB.
        split: Switch = ("NCCL_IB_SPLIT_DATA_ON_QPS", "0"),
        /// Lets PCIe reorder the NIC's writes. `auto` does where libibverbs offers it.
        relaxed_ordering: Switch = ("NCCL_IB_PCI_RELAXED_ORDERING", "auto"),
        /// Sends large messages in a form that switches may route adaptively. `auto` does on
        /// InfiniBand.
        adaptive_routing: Switch = ("NCCL_IB_ADAPTIVE_ROUTING", "auto"),
        /// The bytes above which a message is large, for adaptive routing.
        adaptive_threshold: Number<{ u32::MAX as usize }> = ("NCCL_IB_AR_THRESHOLD", "8192"),
        /// Lets the two NICs of a link agree on their vendor's features, such as congestion
        /// control.
        ece: Switch = ("NCCL_IB_ECE_ENABLE", "1"),
        /// Puts small messages inside their work requests. `auto` does where the NIC can.
        inline: Switch = ("NCCL_IB_USE_INLINE", "auto"),
        /// Registers GPU memory through dma-buf where a trial registration works.
        dmabuf: Switch = ("NCCL_DMABUF_ENABLE", "1"),
        /// 1 reaches GPU memory through a card's Data Direct function, where it has one. 2 makes a
        /// device of each of the two functions.
        data_direct: Count<0, 2> = ("NCCL_IB_DATA_DIRECT", "1"),
        /// Skips the read that makes received data visible to the GPU.
        skip_flush: Switch = ("NCCL_GDR_FLUSH_DISABLE", "0"),
        /// How long the peer's NIC may leave heartbeats unanswered before its path counts as dead
        /// and traffic moves to another. Raise it on fabrics that pause for longer. `auto` is 1 s,
        /// doubled for each step of `NCCL_IB_TIMEOUT` above 20, up to 8 s.
        patience: Option<Duration> = ("WEFT_VERBS_PATIENCE", "auto"),
    }
}

impl Settings {
    /// Whether a port with Data Direct counts as two devices.
    pub fn lists_both_functions(&self) -> bool {
        self.data_direct.0 == 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::Env;

    #[test]
    fn values_that_job_scripts_give_to_nccl_are_accepted() {
        let env = Env::default()
            .with("NCCL_IB_GID_INDEX", -1)
            .with("NCCL_IB_RETRY_CNT", 13)
            .with("NCCL_IB_TC", "0x6a")
            .with("NCCL_IB_PCI_RELAXED_ORDERING", 2)
            .with("NCCL_IB_ADAPTIVE_ROUTING", -2);
        let read = Settings::read(&env).unwrap();
        assert_eq!((read.gid_index.0, read.traffic_class.0), (None, Some(106)));
        assert_eq!((read.relaxed_ordering.0, read.adaptive_routing.0), (None, None));
        let error = Settings::read(&env.with("NCCL_IB_SL", "high")).err().unwrap();
        assert!(error.to_string().starts_with("NCCL_IB_SL=high is not valid"));
    }
}
