"""The server's settings. All but `host` and `allowed_hosts` have the name and the meaning of a flag of TF Serving."""

import dataclasses

from bert_tf.hardware import CPUS
from bert_tf.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerSettings:
    model_base_path: str = setting("", "The folder that holds the numbered versions.")
    model_name: str = setting("default", "The name that clients ask for.")
    model_config_file: str = setting("", "A text ModelServerConfig, in place of the two flags above.")
    host: str = setting("127.0.0.1", "The address to listen on.")
    allowed_hosts: str = setting("", "On loopback, further names that requests may be addressed to, between commas.")
    port: int = setting(8500, "The gRPC port.", 65535)
    rest_api_port: int = setting(0, "The REST port; 0 turns REST off.", 65535)
    rest_api_timeout_in_ms: int = setting(30_000, "How long a REST request may take; 0 sets no limit.")
    rest_api_enable_cors_support: bool = setting(False, "Let pages of any origin call the REST port.")
    rest_api_num_threads: int = setting(4 * CPUS, "REST requests that run at once, outside batches.")
    grpc_max_threads: int = setting(4 * CPUS, "gRPC requests that run at once, outside batches.")
    tensorflow_intra_op_parallelism: int = setting(0, "Threads that share one op; 0 is one for each CPU.")
    tensorflow_inter_op_parallelism: int = setting(0, "Ops that run at once; 0 is automatic.")
    enable_batching: bool | None = setting(None, "Merge concurrent requests. (default: for bert-tf's exports)")
    batching_parameters_file: str = setting("", "With --enable_batching, a text BatchingParameters.")
    enable_per_model_batching_parameters: bool = setting(
        False, "With --enable_batching, batch only the versions that have a batching_params.pbtxt, and by it."
    )
    file_system_poll_wait_seconds: int = setting(1, "How often to look for new versions; 0 never does.")
    model_config_file_poll_wait_seconds: int = setting(0, "How often to read the config file again; 0 never does.")
    allow_version_labels_for_unavailable_models: bool = setting(
        False, "A new label may name a version that is not loaded yet, as any at start-up does."
    )
    max_num_load_retries: int = setting(5, "How often a version that fails to load is tried again unchanged.")
    load_retry_interval_micros: int = setting(60_000_000, "The wait between those tries.")
    saved_model_tags: str = setting("serve", "The tags of the graph to load, with commas between them.")
    enable_model_warmup: bool = setting(True, "Replay a version's warm-up requests before it serves.")
    num_request_iterations_for_warmup: int = setting(0, "How often to replay each; 0 is once.")
    enable_signature_method_name_check: bool = setting(False, "A call must suit its signature's method_name.")
    enable_serialization_as_tensor_content: bool = setting(False, "gRPC replies with packed tensors.")
    enable_grpc_healthcheck_service: bool = setting(False, "Answer gRPC's standard health checks.")
    monitoring_config_file: str = setting("", "A text MonitoringConfig, which turns Prometheus metrics on.")
