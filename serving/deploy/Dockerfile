# Stock TF Serving, with settings that suit bert-tf's exports. Mount an export's base path at /models/model.
FROM tensorflow/serving:2.20.0
COPY --chown=65534:65534 models.config batching.config monitoring.config /config/
# TensorFlow otherwise leaves its faster kernels off on x86 CPUs without VNNI.
ENV TF_ENABLE_ONEDNN_OPTS=1
# The thread that calls a kernel takes a share of its work, where it would only wait.
ENV TF_ONEDNN_THREADPOOL_USE_CALLER_THREAD=1
USER 65534:65534
EXPOSE 8500 8501
# Not the image's script, which would not pass SIGTERM on. The graph is one chain of ops, and each further thread between
# them would keep its own few hundred megabytes of oneDNN's kernels.
ENTRYPOINT ["tensorflow_model_server", \
  "--port=8500", \
  "--rest_api_port=8501", \
  "--model_config_file=/config/models.config", \
  "--model_config_file_poll_wait_seconds=30", \
  "--tensorflow_inter_op_parallelism=1", \
  "--enable_batching", \
  "--batching_parameters_file=/config/batching.config", \
  "--monitoring_config_file=/config/monitoring.config", \
  "--enable_grpc_healthcheck_service"]
