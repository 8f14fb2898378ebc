"""All the state of a packet run. Record 0 of every pool is never used, so 0 ends a list."""

from fabricsim.packet.core.hooks import Feedback, Flow, Hooks, Path
from fabricsim.packet.core.records import Table, f64, i8, i16, i32, i64, record

NEVER = 2**62

# Event kinds. The first four bring a packet over a link: to its end as data or an answer, or into a switch.
ARRIVE, ARRIVE_ANSWER, FORWARD, FORWARD_CONTROL, WAKE, CREDIT, ENQUEUE, START, OPEN, PAUSE, NACK = range(11)
REPLAY_TIMER, PACE, TIMER, SCAN, REROUTE, ANSWER, RELEASE, DRAIN = range(11, 19)
# A connection's timers.
RESEND_TIMER, ACK_TIMER = range(2)
# What a connection carries. The last two answer the first two.
STORE, LOAD, LOAD_DATA, RESPONSE = range(4)
ROLES = 4
# Added to the first of a list of pieces, where a message's number is expected: the frame holds all of them.
PACKED = 2**30
# `Message.done_gate` of one that is no longer wanted.
CANCELLED = -1
# Packet kinds. All but DATA are small, go first, and are exempt from flow control.
DATA, TRIMMED, ACK, NAK, CNP = range(5)
# Connection states.
IDLE, READY, PACED = range(3)
# `Connection.since_ack` while a probe is due, and `Packet.wants_ack` of that probe.
PROBING, PROBE = 32_000, 2
# Why `advance` returned.
RUNNING, REACHED, DRAINED, PAUSED, LINK_FAILED, DATA_LOST, GAVE_UP, HOOK_FAILED, AT_LIMIT = range(9)

NO_FLOW_CONTROL, CREDITS, PFC = range(3)
NO_TRANSPORT, GO_BACK_N, SELECTIVE = range(3)
# Link retry. A link that can lose nothing, and whose replay buffer cannot fill, need only pay for its ACKs.
NO_RETRY, ACKS_ONLY, KEEPS_FRAMES = range(3)
ECMP, SPRAY, ADAPTIVE = range(3)


@record
class Pool:
    free: i32
    used: i32
    # Past this many records the driver must grow the table; room for one event's needs remains.
    limit: i32


@record
class Queue:
    head: i32
    tail: i32


@record
class HeapEvent:
    time_ps: i64
    order: i64
    kind: i32
    target: i32
    value: i32


@record
class Chunk:
    next: i32


@record
class Bucket:
    first_chunk: i32
    # Where its next event goes in `Core.events`, or 0 while it is empty.
    end: i32


@record
class Format:
    """A framing under one kind of access, in one role. A request's or response's payload is that which it is about."""

    overhead_bytes: i32
    command_bytes: i32
    first_packet_bytes: i32
    packed_command_bytes: i32
    command_data_bytes: i32
    pad_to_bytes: i32
    min_wire_bytes: i32
    flit_bytes: i32
    flit_payload_bytes: i32
    carries_data: i8
    # The overhead of the packets that carry the data already pays for these.
    prepaid: i8
    # The sizes of a full packet, and of a train of them.
    commands: i32
    payload_bytes: i32
    wire_bytes: i32
    cost_bytes: i32
    train_packets: i32
    train_wire_bytes: i32
    train_cost_bytes: i32


@record
class Fabric:
    format: Format
    flow_control: i8
    transport: i8
    # Whether anything but plain writes may be under way.
    transacts: i8
    # Whether a store is answered, by a response or by its ACK.
    responds: i8
    ack_answers: i8
    controlled: i8
    probes: i8
    unequal_links: i8
    routing: i8
    cut_through: i8
    link_retry: i8
    replay_can_fill: i8
    in_order: i8
    trimming: i8
    planes: i32
    first_node: i32
    plane_nodes: i32
    plane_links: i32
    first_link: i32
    gpu_ports: i32
    # With those of the answers, which follow the `traffic_classes` where there are any.
    classes: i32
    traffic_classes: i32
    layers: i32
    last_hops: i32
    first_last_hop: i32
    first_dealer: i64
    endpoint_ps: i64
    stripe_bytes: i64
    packet_ps: i64
    receive_ps: i64
    pack_wait_ps: i64
    ack_wait_ps: i64
    staging_ps_per_byte: f64
    drain_ps_per_byte: f64
    adder_ps_per_byte: f64
    outstanding_bytes: i64
    # The payload that a GPU's links carry in a round trip.
    path_bytes: i64
    # The most that is issued at once, and sent as one train of unpacked stores.
    grain_bytes: i32
    largest_bytes: i32
    largest_cost_bytes: i32
    cell_bytes: i32
    signal_bytes: i32
    ack_bytes: i32
    credit_spacing_bytes: i32
    # The most credits that a byte on the wire can cost.
    cost_per_wire_byte: f64
    xon_gap_bytes: i64
    headroom_bytes: i64
    pause_reaction_ps: i64
    replay_bytes: i64
    replay_timer_ps: i64
    link_ack_spacing_bytes: i64
    max_replays: i32
    replays_while_down: i8
    max_retries: i32
    ack_every: i32
    window_bytes: i32
    window_packets: i32
    timeout_ps: i64
    trim_above_bytes: i64
    ecn_min_bytes: i64
    ecn_max_bytes: i64
    ecn_probability: f64
    round_trip_ps: i64
    line_Bps: f64
    # Its congestion control, and that one's row of `Core.paths`.
    hooks: Hooks
    path: i32
    request: Format
    load_data: Format
    response: Format


@record
class Node:
    """A switch, or one plane's side of a GPU."""

    routes: i64
    choices: i32
    first_link: i32
    buffer_bytes: i64
    used_bytes: i64
    # When its adders, or on a GPU's first plane its memory, will have taken all that has arrived.
    drained_ps: i64
    # A NIC that GPUs share holds them back without marking their packets.
    marks_ecn: i8


@record
class Link:
    """One direction of a link. It fills one cache line, so what few packets need has tables of its own."""

    busy_until_ps: i64
    ps_per_byte: f64
    latency_ps: i64
    far_latency_ps: i64
    wire_bytes: i64
    near: i32
    far: i32
    reverse: i32
    # Bytes taken in since the far end last sent a link ACK.
    unacked_bytes: i32
    far_gpu: i16
    fabric: i8
    from_gpu: i8
    waking: i8
    lossy: i8
    down: i8
    retry: i8


@record
class VirtualChannel:
    """A queue at the near end of a link, and its share of the far end's buffer. `vc` for short."""

    packets: Queue
    connections: Queue
    queued_bytes: i64
    peak_bytes: i64
    # Credits in hand. PFC spends none, and pauses the sender once `held_bytes` passes this.
    credit_bytes: i64
    held_bytes: i64
    blocked_since_ps: i64
    unreturned_bytes: i32
    paused: i8
    pausing: i8
    blocked: i8
    own_turn: i8


@record
class Share:
    """The service that a virtual channel, or a whole link, has had, for weighted fair arbitration."""

    served: f64


@record
class LinkStats:
    blocked_ps: i64
    # The time that its port has spent on packets received, which the next one that it sends must wait for.
    receiving_ps: i64
    # Busy time up to the last change of rate, and the wire bytes that it covers.
    busy_ps: i64
    busy_wire_bytes: i64
    retries: i64
    lost_frames: i64
    drops: i64
    trims: i64


@record
class Errors:
    """A frame is lost when its hazard exhausts the exponentially distributed budget."""

    per_frame: f64
    per_byte: f64
    budget: f64
    # The frame that brings this count to 0 is corrupted on purpose.
    forced_in: i64
    # The mean time between losses of lock, or 0 for none; the latest or next one; and how long each lasts.
    lock_period_ps: f64
    unlocked_ps: i64
    relock_ps: i64


@record
class Retry:
    frames: Queue
    control: Queue
    cursor: i32
    unanswered: i32
    next_seq: i32
    expected_seq: i32
    held_bytes: i64
    progress_ps: i64
    replays: i32
    nack_sent: i8
    timer_armed: i8


@record
class Frame:
    """An entry of a replay buffer. `packet` is 0 once the far end has taken the packet."""

    next: i32
    seq: i32
    packet: i32
    wire_bytes: i32
    frames: i32
    acked_ps: i64


@record
class Packet:
    """A packet, or a train of `frames` back-to-back packets of one message."""

    next: i32
    connection: i32
    # The `Sent` record under a reliable transport, else the message or PACKED pieces.
    owner: i32
    seq: i32
    payload_bytes: i32
    wire_bytes: i32
    cost_bytes: i32
    # The virtual channel that it came by, as an index of `Core.vcs`.
    vc: i32
    tail_ps: i64
    sent_ps: i64
    # The first of the ACKs that ride on it.
    riders: i32
    # The destination GPU, or -1 for a packet that ends at the far end of its first link.
    dst: i16
    frames: i16
    # In a train, the wire bytes of each frame but the last.
    frame_bytes: i16
    kind: i8
    # The number of its virtual channel within a link.
    channel: i8
    ecn: i8
    wants_ack: i8
    resent: i8
    round: i8


@record
class Piece:
    """The part of a message that one connection still has to send, or that a packed frame holds.

    Responses and probes belong to message 0, since they may outlive their own.
    """

    next: i32
    message: i32
    left_bytes: i64


@record
class Issue:
    """When a piece's bytes come from the kernel: a grain at each interval, and the last at `end_ps`."""

    end_ps: i64
    interval_ps: i64
    grain_bytes: i64


@record
class Outstanding:
    """What one GPU has asked for or stored and not had answered, and its links that wait for room."""

    used_bytes: i64
    waiting: Queue


@record
class Waiting:
    """The connections of one link that wait for room. Its row is one more than the link's."""

    next: i32
    connections: Queue


@record
class Grant:
    """A connection's claim on its GPU's outstanding bytes."""

    next: i32
    size_bytes: i32
    # While it waits, the limit that it is under.
    limit_bytes: i64


@record
class HeldAcks:
    """ACKs wait at the `holder`, the connection for stores to their peer, for a frame of any role to go that way."""

    acks: Queue
    holder: i32


@record
class Sent:
    """A packet that is not yet acknowledged. `arrival` is the receiver's bitmap: its place in arrival order."""

    next: i32
    connection: i32
    seq: i32
    message: i32
    payload_bytes: i32
    arrival: i32
    sent_ps: i64


@record
class Connection:
    """Both ends of the flow from one GPU port to one destination, in one traffic class and role."""

    next: i32
    link: i32
    pieces: Queue
    unacked: Queue
    resend: i32
    next_seq: i32
    received: i32
    answered: i32
    active_ps: i64
    in_flight_bytes: i32
    src: i16
    dst: i16
    since_ack: i16
    # Rewinds since the last progress.
    retries: i16
    round: i8
    channel: i8
    state: i8
    role: i8


@record
class Message:
    left_bytes: i64
    src: i16
    dst: i16
    fabric: i8
    traffic_class: i8
    # `dst` loads it from `src`. On one link of a tree: the switch adds it to others.
    pulled: i8
    added: i8
    done_gate: i32
    sent_gate: i32
    unsent_pieces: i32
    # A link that the message crosses and then ends, or -1 to route it to `dst`.
    link: i32
    # Its stores or loads are issued evenly over `issue_ps`, while its GPU has less than the limit outstanding.
    limit_bytes: i64
    size_bytes: i64
    finish_ps: i64
    start_ps: i64
    issue_ps: i64
    # Jobs that share GPUs have connections of their own.
    job: i32


@record
class Gate:
    """Opens `delay_ps` after the last of its inputs, then starts its followers."""

    ready_ps: i64
    delay_ps: i64
    waiting: i32
    first_follower: i32
    followers: i32
    reported: i8


@record
class Striper:
    """Where a GPU's next message starts among its links."""

    position: i32
    last_link: i32


@record
class Core:
    now_ps: i64
    until_ps: i64
    event_budget: i64
    status: i64
    culprit: i64
    needs_room: i8
    timers_on: i8
    scanning: i8
    # Whether there are tables of `issues`, `grants`, `jobs` and `held`, and whether routes have ever changed.
    timed: i8
    limited: i8
    has_jobs: i8
    holds_acks: i8
    rerouted: i8
    # One plane that runs alone has only a share of each GPU's outstanding bytes, and must not be held back by that.
    stops_at_limit: i8
    gpus: i64
    networks: i64
    # Virtual channel `c` of link `l` is `vcs[(l << vc_shift) + c]`.
    vc_shift: i64
    # The most connections that a pair of GPUs can have in one role.
    pair_slots: i64
    seed: i64
    draws: i64
    scan_period_ps: i64

    tick: i64
    filled_buckets: i64
    due_next: i64
    fetched_end: i64
    due_end: i64
    heap_order: i64
    opened_count: i64
    parked: Queue
    # Packets that nothing resends, until the driver has seen whose they were.
    lost: Queue

    payload_bytes: i64
    delivered_bytes: i64
    wire_bytes: i64
    retransmits: i64
    timeouts: i64
    packed_stores: i64
    packed_frames: i64

    chunk_pool: Pool
    heap_pool: Pool
    packet_pool: Pool
    frame_pool: Pool
    piece_pool: Pool
    sent_pool: Pool
    connection_pool: Pool
    slot_pool: Pool

    buckets: Table[Bucket]
    bucket_groups: Table[i32]
    chunks: Table[Chunk]
    events: Table[i64]
    due: Table[i64]
    sorting: Table[i64]
    digit_counts: Table[i32]
    heap: Table[HeapEvent]
    # The next due events, by kind.
    upcoming: Table[i64]

    fabrics: Table[Fabric]
    class_costs: Table[f64]
    nodes: Table[Node]
    routes: Table[i32]
    choices: Table[i32]
    # Which of its fabric's last-hop switches each GPU hangs from, and the packets each node has sprayed to each.
    last_hops: Table[i32]
    dealt: Table[i64]
    links: Table[Link]
    # As built, whatever faults do.
    link_rates_Bps: Table[f64]
    # The routes have been told that it is down, and avoid it.
    avoided: Table[i8]
    # Those sent for the first time.
    link_frames: Table[i64]
    vcs: Table[VirtualChannel]
    vc_shares: Table[Share]
    link_shares: Table[Share]
    stats: Table[LinkStats]
    errors: Table[Errors]
    retries: Table[Retry]
    frames: Table[Frame]
    packets: Table[Packet]

    # For each job, network, role and pair of GPUs: its first slot, or its connection where there can be only one.
    pairs: Table[i32]
    slots: Table[i32]
    link_slots: Table[i32]
    stripers: Table[Striper]
    first_hops: Table[i32]
    connections: Table[Connection]
    grants: Table[Grant]
    held: Table[HeldAcks]
    jobs: Table[i32]
    outstanding: Table[Outstanding]
    waiting: Table[Waiting]
    pieces: Table[Piece]
    issues: Table[Issue]
    sent: Table[Sent]

    # A congestion control's records extend these, so each takes several rows.
    flows: Table[Flow]
    flow_rows: i64
    paths: Table[Path]
    feedback: Feedback

    messages: Table[Message]
    gates: Table[Gate]
    # A message, or the bitwise complement of a gate.
    followers: Table[i32]
    opened: Table[i32]
