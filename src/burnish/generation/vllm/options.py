"""The options of generation with vLLM. This module imports nothing heavy."""

from dataclasses import dataclass

from burnish.declare import option


@dataclass
class VLLMOptions:
    use_vllm: bool = option(False, "Generate with vLLM in place of the built-in engine.")
    vllm_mode: str = option(
        "colocate", "Run vLLM on the training GPUs, or call a running `vllm serve`.", choices=("colocate", "server")
    )
    vllm_structured_outputs_regex: str | None = option(None, "A regular expression that every completion must match.")

    vllm_model_impl: str = option(
        "vllm", "Whose model code a colocated vLLM runs.", choices=("vllm", "transformers", "auto")
    )
    vllm_enable_sleep_mode: bool = option(False, "Free a colocated vLLM's weights and cache while the model trains.")
    vllm_gpu_memory_utilization: float = option(0.3, "The share of each GPU's memory that a colocated vLLM takes.")
    vllm_max_model_length: int | None = option(
        None,
        "Most tokens of a prompt and its completion in a colocated vLLM. By default, the model's limit, or less if "
        "the cache cannot hold that many.",
    )
    vllm_tensor_parallel_size: int = option(1, "Number of ranks that share one colocated vLLM.")

    vllm_server_base_url: str | None = option(None, "The server's address, in place of its host and port.")
    vllm_server_host: str = option("127.0.0.1", "The server's host.")
    vllm_server_port: int = option(8000, "The server's port.")
    vllm_server_timeout: float = option(240.0, "Seconds to wait for the server to start, or to answer.")
    vllm_group_port: int = option(51216, "The port on this machine through which the server joins to get weights.")
