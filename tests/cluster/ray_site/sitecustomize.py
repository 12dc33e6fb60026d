"""Gives every Python process of a Ray node, including the driver, the address in $NODE_IP_ADDRESS.

Even with --node-ip-address, `ray start` and its agents would look up the route to a public name server.
"""

import os

from ray._private import services

assert services.node_ip_address_from_perspective
services.node_ip_address_from_perspective = lambda address=None: os.environ["NODE_IP_ADDRESS"]
